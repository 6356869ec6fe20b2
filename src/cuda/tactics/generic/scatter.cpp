// A scatter as a generated kernel with a thread for each update or run of them. One that must keep
// its order sorts the updates by where they go instead.

#include "plan/scatter.h"

#include "base/check.h"
#include "cuda/backend.h"
#include "cuda/jit/kernel.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/sort/sort.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128;

constexpr std::string_view kOrderedSource = R"(#include "generic/scatter.cuh"

extern "C" __global__ void kernel(const i64* positions, const i64* order, const {0}* updates,
                                  {0}* to, i32* fault, i64 count) {{
  scatter_in_order(positions, order, updates, to, fault, count,
                   [](Wide<{0}> element, Wide<{0}> update) {{ return {1}; }});
}}
)";

/// A list of where each update goes, in row-major order; -1 if out of range.
Value positions_of(const Node& scatter, Builder& b) {
  const Type type = b.type(scatter.operands[1]);
  const Value zero = b.literal(0, type);
  Value position = zero, is_inside = b.literal(1, {DType::boolean, type.shape});
  for (int axis = 0; axis < scatter.type.rank(); ++axis) {
    const Value index = scatter.operands[axis + 1];
    const Value size = b.add(Op::size, {}, {{"of", Shape{scatter.type.shape[axis]}}}, type);
    position = b.add(Op::add, {b.add(Op::mul, {position, size}), index});
    for (Value test : {b.add(Op::le, {zero, index}), b.add(Op::lt, {index, size})}) {
      is_inside = b.add(Op::bit_and, {is_inside, test});
    }
  }
  return b.reshape(b.add(Op::where, {is_inside, position, b.literal(-1, type)}), {type.elements()});
}

void apply_in_order(Value scatter, const Problem& problem, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[scatter];
  const Value positions = positions_of(node, b);
  const Expr count = b.type(positions).elements();
  const Operand places = emitter.dense(positions);
  // Narrower keys take a radix sort half as many passes.
  const bool fits_i32 = node.type.elements().range().max <= INT32_MAX;
  const Value keys = b.cast(positions, fits_i32 ? DType::i32 : DType::i64);
  const Operand order =
      emit_sort(b.add(Op::sort, {keys}, {{"descending", int64_t{0}}}), problem, emitter);
  const std::string& combine = node.text("combine");
  const std::string combined =
      combine == "copy" ? "update" : fmt::format("op::{}(element, update)", combine);
  emitter.add(to_step({.source = fmt::format(kOrderedSource, node.type.dtype, combined),
                       .operands = {places,
                                    order,
                                    emitter.dense(node.operands.back()),
                                    emitter.result(scatter),
                                    {Operand::Space::fault}},
                       .sizes = {count},
                       .grid = {ceil_div(count, kThreads), 1, 1},
                       .threads = kThreads},
                      emitter.sources()));
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::scatter)) return {};
  return {{Json::object(), 2 * kLaunchMicroseconds + roofline(problem)}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value scatter = problem.region.anchors()[0];
  copy_base(scatter, backend(), problem, emitter);
  if (emitter.graph()[scatter].integer("ordered") != 0) {
    apply_in_order(scatter, problem, emitter);
  } else {
    apply_updates(backend(), problem, emitter);
  }
}

}  // namespace

const Tactic kScatter{"scatter", propose, build};

}  // namespace cupola::cuda
