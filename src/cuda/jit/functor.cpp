#include "cuda/jit/functor.h"

#include <algorithm>
#include <set>

#include "base/check.h"

namespace cupola::cuda {

std::string Instantiation::functor(std::string_view name, const Program& program,
                                   const std::vector<int>& code, const Subgraph& part,
                                   const Values& roots,
                                   const std::function<void(Printer&)>& members) {
  std::set<int> inputs;
  bool can_fault = false;
  for (int i : code) {
    if (program.code[i].kind == Instruction::Kind::load) inputs.insert(program.code[i].buffer);
    can_fault |= program.code[i].kind == Instruction::Kind::bind;
  }

  Printer printer(program, out_);
  needs_i64_ |= printer.index_type() == "i64";
  std::vector<std::string> arguments;
  const auto pointer = [&](const std::string& type, const std::string& member, Operand operand) {
    out_.line("{}* {};", type, member);
    arguments.push_back(fmt::format("tensor{}", pointers_.size()));
    pointers_.push_back(fmt::format("{}* {}", type, arguments.back()));
    emitter_.place({&operand, 1}, part.leaves, roots);
    kernel_.operands.push_back(operand);
  };
  out_.block(
      fmt::format("struct {}", name),
      [&] {
        for (int i : inputs) {
          pointer(fmt::format("const {}", program.inputs[i]), fmt::format("in{}", i),
                  {Operand::Space::input, i});
        }
        for (int i = 0; i < std::ssize(roots); ++i) {
          pointer(fmt::format("{}", program.outputs[i]), fmt::format("out{}", i),
                  {Operand::Space::output, i});
        }
        if (can_fault) pointer("i32", "fault", {Operand::Space::fault});
        for (size_t i = 0; i < printer.symbols().size(); ++i) {
          out_.line("Index size{};", i);
          arguments.push_back(size(printer.symbols()[i]));
        }
        members(printer);
      },
      ";\n");
  return fmt::format("{}{{{}}}", name, fmt::join(arguments, ", "));
}

std::string Instantiation::size(Expr size) {
  needs_i64_ |= size.range().max > 1 << 30;
  if (size.is_constant()) return format_as(size);
  Shape& sizes = kernel_.sizes;
  const auto position = std::ranges::find(sizes, size) - sizes.begin();
  if (position == std::ssize(sizes)) sizes.push_back(size);
  return fmt::format("Index(given{})", position);
}

std::string Instantiation::parameters() const {
  std::vector<std::string> all = pointers_;
  for (size_t i = 0; i < kernel_.sizes.size(); ++i) all.push_back(fmt::format("i64 given{}", i));
  return fmt::format("{}", fmt::join(all, ", "));
}

}  // namespace cupola::cuda
