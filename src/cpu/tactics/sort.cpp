// A sort and a search, on keys that are widened to f32, f64 or i64.

#include "cpu/tactics/anchor.h"
#include "cpu/tactics/tactics.h"
#include "ir/sorting.h"

namespace cupola::cpu {
namespace {

DType key_type(DType given) { return is_float(given) ? compute_type(given) : DType::i64; }

template <Op kAnchor>
std::vector<Proposal> propose(const Problem& problem) {
  return propose_for(kAnchor, problem);
}

/// Sorts whole rows, and leaves it to the emitter to pick the ranks.
void build_sort(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const Value keys = b.cast(node.operands[0], key_type(b.dtype(node.operands[0])));
  const int axis = node.type.rank() - 1;
  const Shape shape = around_axis(b.shape(keys), axis);
  const int64_t descending = node.integer("descending");
  Value whole = anchor;
  if (const auto [first, count] = Ranks::of(b.graph(), node); count != shape[1]) {
    whole = b.add(Op::sort, {keys}, {{"descending", descending}});
    emitter.replace(anchor, b.slice(whole, axis, first, count));
  }
  emitter.add({"cpu.sort",
               {{"dtype", b.dtype(keys)},
                {"shape", Shape{shape[0], shape[1]}},
                {"descending", descending != 0}},
               {emitter.dense(keys), emitter.result(whole)}});
}

void build_search(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const DType dtype = key_type(b.dtype(node.operands[0]));
  const Value rows = b.cast(node.operands[0], dtype), values = b.cast(node.operands[1], dtype);
  const Shape shape = around_axis(b.shape(rows), b.type(rows).rank() - 1);
  const Expr each = b.type(rows).rank() == 1 ? node.type.elements() : node.type.shape.back();
  Value wide = anchor;
  if (node.type.dtype != DType::i64) {
    wide = b.add(Op::search, node.operands, node.attributes, {DType::i64});
    emitter.replace(anchor, b.cast(wide, node.type.dtype));
  }
  emitter.add({"cpu.search",
               {{"dtype", dtype},
                {"shape", Shape{shape[0], shape[1], each}},
                {"right", node.integer("right") != 0}},
               {emitter.dense(rows), emitter.dense(values), emitter.result(wide)}});
}

}  // namespace

const Tactic kSort{"sort", propose<Op::sort>, build_sort};
const Tactic kSearch{"search", propose<Op::search>, build_search};

}  // namespace cupola::cpu
