// A user's Triton kernel, as one step that overlaps no other.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/tactics.h"
#include "ir/launch.h"
#include "plan/emitter.h"
#include "plan/notes.h"

namespace cupola::cuda {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  const Values anchors = problem.region.anchors();
  if (anchors.empty() || problem.region.graph[anchors[0]].op != Op::launch) return {};
  return {{Json::object(), kLaunchMicroseconds}};
}

/// Memory that the kernel may write, which starts with the operand's values unless it is blank.
/// The linker drops the copy if the result has taken over the operand's memory.
Operand writable(const Problem& problem, Value launch, int64_t index, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Values anchors = problem.region.anchors();
  const auto found = std::ranges::find_if(anchors, [&](Value anchor) {
    return b[anchor].op == Op::written && b[anchor].integer("index") == index;
  });
  const Value written =
      found != anchors.end() ? *found : b.add(Op::written, {launch}, {{"index", index}});
  if (std::ranges::count(b[launch].ints("blank"), index) > 0) return emitter.result(written);

  const auto [graph, leaves] = emitter.remainder({b[launch].operands[index]});
  Step copy = backend().generic(graph, problem, emitter.sources());
  copy.note = note_of(graph, kGenerated.name);
  emitter.place(copy.operands, leaves, {written});
  emitter.add(std::move(copy));
  return emitter.dense(written);
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value launch = problem.region.anchors()[0];
  const Node& node = problem.region.graph[launch];
  const ForeignKernel kernel = ForeignKernel::of(node);
  std::vector<Operand> memories;
  for (int64_t index = 0; index < std::ssize(node.operands); ++index) {
    const bool is_written = std::ranges::count(node.ints("writes"), index) > 0;
    memories.push_back(is_written ? writable(problem, launch, index, emitter)
                                  : emitter.dense(node.operands[index]));
  }

  Step step{.kind = "cuda.kernel",
            .parameters = {{"entry", kernel.entry},
                           {"arguments", Json::array()},
                           {"overlaps", false},
                           {"grid", node.sizes("grid")},
                           {"threads", kernel.threads},
                           {"shared_bytes", kernel.shared_bytes},
                           {"cluster", kernel.cluster},
                           {"prefers_cache", true}},
            .operands = {},
            .code = kernel.code,
            .note = {.tactic = std::string(kForeign.name), .ops = {kernel.entry}}};
  for (size_t i = 0; i < kernel.arguments.size(); ++i) {
    const auto& [type, operand, bits] = kernel.arguments[i];
    const Expr value = node.sizes("values")[i];
    Json& argument = step.parameters["arguments"].emplace_back(Json{{"type", type}});
    if (type == "pointer") {
      const Operand& memory = memories[operand];
      step.operands.push_back({memory.space, memory.index, memory.offset + value});
    } else if (bits) {
      argument["bits"] = *bits;
    } else {
      argument["size"] = value;
    }
  }
  emitter.add(std::move(step));
}

}  // namespace

const Tactic kForeign{"triton", propose, build};

}  // namespace cupola::cuda
