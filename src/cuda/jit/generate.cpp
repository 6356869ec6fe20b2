#include "cuda/jit/generate.h"

#include "base/check.h"
#include "cuda/jit/generators.h"
#include "fuse/overlays.h"

namespace cupola::cuda {

Kernel frame(Kernel kernel, const Program& program, Writer& out, const std::function<void()>& body,
             const std::set<int>& constant) {
  std::vector<std::string> parameters;
  for (int i = 0; i < std::ssize(program.inputs); ++i) {
    parameters.push_back(fmt::format("const {}* {}in{}", program.inputs[i],
                                     constant.contains(i) ? "__restrict__ " : "", i));
    kernel.operands.push_back({Operand::Space::input, i});
  }
  for (int i = 0; i < std::ssize(program.outputs); ++i) {
    parameters.push_back(fmt::format("{}* out{}", program.outputs[i], i));
    kernel.operands.push_back({Operand::Space::output, i});
  }
  if (program.can_fault()) {
    parameters.emplace_back("i32* fault");
    kernel.operands.push_back({Operand::Space::fault});
  }
  for (size_t i = 0; i < kernel.sizes.size(); ++i)
    parameters.push_back(fmt::format("i64 given{}", i));
  out.block(fmt::format("extern \"C\" __global__ void __launch_bounds__({}) kernel({})",
                        kernel.threads, fmt::join(parameters, ", ")),
            body);
  kernel.source = out.text();
  return kernel;
}

bool is_plain_load(const Program& program, int instruction) {
  return program.code[instruction].kind == Instruction::Kind::load &&
         closure(program, {instruction}, [](int) { return false; }).size() == 1;
}

std::vector<int> reduced_loads(const Program& program) {
  std::vector<int> reductions;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].kind == Instruction::Kind::reduce) reductions.push_back(i);
  }
  std::vector<int> loads = closure(program, reductions, [](int) { return false; });
  std::erase_if(loads, [&](int i) {
    return !is_plain_load(program, i) || !program.code[i].position.depends_on(program.column);
  });
  return loads;
}

Step generate_step(const Program& program, const Mapping& mapping, Sources& sources,
                   const std::set<int>& weights) {
  Step step = to_step(mapping.across > 0 ? generate_transposition(program, mapping)
                                         : generate_sweeps(program, mapping, weights),
                      sources);
  if (mapping.prefers_cache) step.parameters["prefers_cache"] = true;
  if (mapping.spread_axis > 0) return step;  // It may compute an element twice.
  for (const auto& [output, input] : overlays_of(program)) {
    step.overlays.push_back({static_cast<int>(program.inputs.size()) + output, input});
  }
  return step;
}

}  // namespace cupola::cuda
