#include "cuda/tactics/split_reductions.h"

#include <algorithm>

#include "cuda/backend.h"
#include "fuse/program.h"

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

/// Stores the reduction of each part, and returns the reduction of those, in the compute type.
Value in_two_stages(const Node& reduce, int64_t parts, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Op combine = parse_op(reduce.text("combine"));
  const Value x = b.cast(reduce.operands[0], compute_type(reduce.type.dtype));
  const Ints axes = reduce.ints("axes");
  Expr columns = 1;
  for (int64_t axis : axes) columns = columns * b.shape(x)[axis];
  Ints order = identity_order(b.type(x).rank());
  std::ranges::stable_partition(order, [&](int64_t i) { return std::ranges::count(axes, i) > 0; });

  const Expr rows = reduce.type.elements(), length = round_up(ceil_div(columns, parts), kWidestRun);
  const Value matrix = b.reshape(b.permute(x, order), {columns, rows});
  const Value padded = padded_for(combine, b, matrix, {parts * length, rows});
  const Value partial = b.reduce(combine, b.reshape(padded, {parts, length, rows}), {1});
  emitter.dense(partial);

  Shape shape;
  for (int64_t axis : order) shape.push_back(shape.empty() ? parts : reduce.type.shape[axis]);
  return b.reduce(combine, b.permute(b.reshape(partial, shape), inverse_order(order)), axes);
}

}  // namespace

void split_reductions(const Problem& problem, int64_t parts, Emitter& emitter) {
  const Graph& region = problem.region.graph;
  Value total = -1;
  for (Value value = 0; value < region.size(); ++value) {
    if (region[value].op != Op::reduce) continue;
    if (total >= 0) emitter.dense(total);
    total = in_two_stages(region[value], parts, emitter);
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
  emitter.place(step.operands, leaves, by_row);
  emitter.add(std::move(step));
}

}  // namespace cupola::cuda
