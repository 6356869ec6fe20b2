#include "cuda/jit/functor.h"

#include <algorithm>

#include "base/check.h"

namespace cupola::cuda {
namespace {

constexpr int kReservedSharedBytes = 1024;  // The driver's, in each block.

}  // namespace

int Footprint::registers() const {
  // Each of four schedulers has 512 registers for a lane, and hands them out in eights.
  return std::min(512 / ((threads / 32 * resident + 3) / 4) / 8 * 8, 255);
}

int blocks_fitting(int shared_bytes, const Target& target) {
  return (target.shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
}

int half_of_shared(const Target& target) {
  return (target.shared_bytes - kReservedSharedBytes) / 2;
}

void Instantiation::print_constants(DType element, const std::vector<Constant>& constants) {
  out_.line("using Element = {};", element);
  out_.line("using Index = ::Index;");
  for (const Constant& constant : constants) out_.line("{};", constant.text);
}

void Instantiation::config(const Atom& atom, const std::vector<Constant>& constants,
                           const SharedLayout& shared, const std::vector<Wgmma>& products) {
  const auto members = [&] {
    print_constants(atom.left, constants);
    print_atom(out_, atom);
    if (shared.bytes() > 0) shared.print(out_);
    for (const Wgmma& wgmma : products) print_wgmma(out_, atom, wgmma);
  };
  out_.block("struct Config", members, ";\n");
}

void Instantiation::config(DType element, const std::vector<Constant>& constants,
                           const SharedLayout& shared) {
  const auto members = [&] {
    print_constants(element, constants);
    if (shared.bytes() > 0) shared.print(out_);
  };
  out_.block("struct Config", members, ";\n");
}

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
  const auto member = [&](const std::string& type, const std::string& field, Operand operand) {
    out_.line("{}* {};", type, field);
    emitter_.place({&operand, 1}, part.leaves, roots);
    arguments.push_back(pointer(type, operand));
  };
  out_.block(
      fmt::format("struct {}", name),
      [&] {
        for (int i : inputs) {
          member(fmt::format("const {}", program.inputs[i]), fmt::format("in{}", i),
                 {Operand::Space::input, i});
        }
        for (int i = 0; i < std::ssize(roots); ++i) {
          member(fmt::format("{}", program.outputs[i]), fmt::format("out{}", i),
                 {Operand::Space::output, i});
        }
        if (can_fault) member("i32", "fault", {Operand::Space::fault});
        for (size_t i = 0; i < printer.symbols().size(); ++i) {
          out_.line("Index size{};", i);
          arguments.push_back(size(printer.symbols()[i]));
        }
        members(printer);
      },
      ";\n");
  return fmt::format("{}{{{}}}", name, fmt::join(arguments, ", "));
}

std::string Instantiation::pointer(std::string_view type, Operand operand) {
  std::string name = fmt::format("tensor{}", pointers_.size());
  pointers_.push_back(fmt::format("{}* {}", type, name));
  kernel_.operands.push_back(operand);
  return name;
}

std::string Instantiation::tensor_map(Operand operand, TensorMap map) {
  map.operand = static_cast<int>(pointers_.size());
  pointer("const void", operand);
  kernel_.maps.push_back(std::move(map));
  return fmt::format("map{}", kernel_.maps.size() - 1);
}

std::string Instantiation::size(Expr size) {
  admit(size);
  if (size.is_constant()) return format_as(size);
  Shape& sizes = kernel_.sizes;
  const auto position = std::ranges::find(sizes, size) - sizes.begin();
  if (position == std::ssize(sizes)) sizes.push_back(size);
  return fmt::format("Index(given{})", position);
}

std::string Instantiation::given(Expr value) {
  kernel_.sizes.push_back(value);
  return fmt::format("given{}", kernel_.sizes.size() - 1);
}

std::string Instantiation::trigger(const Json& config) {
  return fmt::format("Trigger{{int({})}}", given(config.value("trigger", 0)));
}

std::string Instantiation::direction(const Json& config) {
  return fmt::format("{} != 0", given(config.value("backwards", false) ? 1 : 0));
}

Expr Instantiation::persist(const PersistentGrid& grid, const Target& target, int cluster) {
  kernel_.persistent = grid;
  return grid.workers(target.multiprocessors / cluster) * cluster;
}

void Instantiation::launch(Expr blocks, const Footprint& footprint,
                           const std::function<void()>& body) && {
  std::vector<std::string> parameters = pointers_;
  for (size_t i = 0; i < kernel_.sizes.size(); ++i)
    parameters.push_back(fmt::format("i64 given{}", i));
  for (size_t i = 0; i < kernel_.maps.size(); ++i)
    parameters.push_back(fmt::format("const __grid_constant__ TensorMap map{}", i));
  out_.block(fmt::format("extern \"C\" __global__ void __launch_bounds__({}, {}) kernel({})",
                         footprint.threads, footprint.resident, fmt::join(parameters, ", ")),
             body);

  for (const std::string& header : headers_)
    kernel_.source += fmt::format("#include \"{}\"\n", header);
  kernel_.source +=
      fmt::format("\nusing Index = {};\n\n{}", needs_i64_ ? "i64" : "i32", out_.text());
  kernel_.grid = {blocks, 1, 1};
  kernel_.threads = footprint.threads;
  kernel_.shared_bytes = footprint.shared_bytes;
  kernel_.cluster = footprint.cluster;
  kernel_.prefers_cache = footprint.prefers_cache;
  kernel_.is_cooperative = footprint.is_cooperative;
  Step step = to_step(std::move(kernel_), emitter_.sources());
  step.note = std::move(note_);
  emitter_.add(std::move(step));
}

}  // namespace cupola::cuda
