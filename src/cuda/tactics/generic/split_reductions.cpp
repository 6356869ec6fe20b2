#include "cuda/tactics/generic/split_reductions.h"

#include <algorithm>

#include "cuda/backend.h"
#include "fuse/program.h"
#include "plan/notes.h"

namespace cupola::cuda {
namespace {

/// A part starts at a multiple of this, so that wide loads stay aligned.
constexpr int64_t kWidestRun = 8;

/// `x` at the start of `shape`, and elsewhere what `combine` ignores.
Value padded_for(Op combine, Builder& b, Value x, const Shape& shape) {
  if (combine == Op::add || shape == b.shape(x)) return b.pad(x, shape);
  const Attribute ignored =
      std::visit([](auto v) { return Attribute(v); }, identity(combine, b.dtype(x)));
  return b.add(Op::where,
               {b.pad(b.literal(1, {DType::boolean, b.shape(x)}), shape), b.pad(x, shape),
                b.add(Op::literal, {}, {{"value", ignored}}, {b.dtype(x), shape})});
}

/// The first and the end of the adjacent axes that hold the most of a reduction's terms.
std::pair<int64_t, int64_t> longest_stretch(const Shape& shape, const Ints& axes,
                                            const Bindings& usual) {
  std::pair<int64_t, int64_t> longest;
  int64_t most = -1;
  for (int64_t first : axes) {
    int64_t end = first;
    while (std::ranges::count(axes, end) > 0) ++end;
    const int64_t terms =
        element_count(std::span(shape).subspan(first, end - first)).evaluate(usual);
    if (terms > most) most = terms, longest = {first, end};
  }
  return longest;
}

/// Stores the reduction of each part, and returns the reduction of those, in the compute type. The
/// other axes stay as they are meanwhile, so that the loads run along whichever is last.
Value in_two_stages(const Node& reduce, int64_t parts, const Bindings& usual, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Op combine = parse_op(reduce.text("combine"));
  const Value x = b.cast(reduce.operands[0], compute_type(reduce.type.dtype));
  const Ints axes = reduce.ints("axes");
  Shape shape = b.shape(x);
  const auto [first, end] = longest_stretch(shape, axes, usual);
  const auto count = [&](int64_t from, int64_t to) {
    return element_count(std::span(shape).subspan(from, to - from));
  };
  const Expr outer = count(0, first), terms = count(first, end),
             inner = count(end, std::ssize(shape));

  const Expr length = round_up(ceil_div(terms, parts), kWidestRun);
  const Value padded =
      padded_for(combine, b, b.reshape(x, {outer, terms, inner}), {outer, parts * length, inner});
  const Value partial = b.reduce(combine, b.reshape(padded, {outer, parts, length, inner}), {2});
  emitter.dense(partial);

  for (int64_t axis = first; axis < end; ++axis) shape[axis] = axis == first ? parts : 1;
  return b.reduce(combine, b.reshape(partial, shape), axes);
}

/// A matmul as the sum of [..., depth, rows, columns] over its depth. Its rows and columns then lie
/// side by side, as suits a factor that is contiguous along them.
Value as_reduction(const Node& matmul, Builder& b) {
  const int64_t rank = matmul.type.rank();
  Shape shape = matmul.type.shape;
  shape.insert(shape.end() - 2, b.shape(matmul.operands[0]).back());
  const auto spread = [&](Value factor, int64_t repeated_axis) {
    const Value wide = b.cast(b.transpose(factor), compute_type(matmul.type.dtype));
    Shape own = b.shape(wide);
    own.insert(own.begin(), rank - own.size(), 1);
    own.insert(own.begin() + repeated_axis, 1);
    return b.broadcast(b.reshape(wide, own), shape);
  };
  const Value terms =
      b.add(Op::mul, {spread(matmul.operands[0], rank), spread(matmul.operands[1], rank - 1)});
  return b.reduce(Op::add, terms, {rank - 2});
}

}  // namespace

Ints around_split(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  if (const std::optional<Value> matmul = problem.region.anchor(Op::matmul)) {
    const std::span<const Expr> shape = graph[*matmul].type.shape;
    return evaluate(
        Shape{element_count(shape.first(shape.size() - 2)),
              graph[graph[*matmul].operands[0]].type.shape.back(), element_count(shape.last(2))},
        problem.usual);
  }
  const Node& reduce = *std::ranges::find(graph.nodes, Op::reduce, &Node::op);
  const Shape& shape = graph[reduce.operands[0]].type.shape;
  const auto [first, end] = longest_stretch(shape, reduce.ints("axes"), problem.usual);
  Ints around(3, 1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    around[axis < first ? 0 : axis < end ? 1 : 2] *= shape[axis].evaluate(problem.usual);
  }
  return around;
}

void split_reductions(const Problem& problem, int64_t parts, Emitter& emitter) {
  const Graph& region = problem.region.graph;
  if (const std::optional<Value> matmul = problem.region.anchor(Op::matmul)) {
    Builder& b = emitter.builder();
    const auto& [dtype, shape] = region[*matmul].type;
    const Value sums =
        in_two_stages(b[as_reduction(region[*matmul], b)], parts, problem.usual, emitter);
    emitter.dense(sums);
    return emitter.replace(*matmul, b.cast(b.reshape(sums, shape), dtype));
  }
  Value total = -1;
  for (Value value = 0; value < region.size(); ++value) {
    if (region[value].op != Op::reduce) continue;
    if (total >= 0) emitter.dense(total);
    total = in_two_stages(region[value], parts, problem.usual, emitter);
    emitter.replace(value, emitter.builder().cast(total, region[value].type.dtype));
  }

  // One kernel finishes what has a value a row, and the emitter is left with the rest.
  Values by_row;
  for (Value output : region.outputs) {
    if (region[output].type.shape == emitter.graph()[total].type.shape) by_row.push_back(output);
  }
  if (by_row.size() < region.outputs.size()) emitter.dense(total);
  if (by_row.empty()) return;
  const auto [graph, leaves] = emitter.remainder(by_row);
  Step step = backend().generic(graph, problem, emitter.sources());
  step.note = note_of(graph, backend().tactics[0].name);
  emitter.place(step.operands, leaves, by_row);
  emitter.add(std::move(step));
}

}  // namespace cupola::cuda
