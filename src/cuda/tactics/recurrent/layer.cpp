#include "cuda/tactics/recurrent/layer.h"

#include <algorithm>

#include "cuda/jit/parts.h"

namespace cupola::cuda {
namespace {

/// A step with fewer rows or fewer multiplications gains little by TF32, and eager keeps its
/// digits.
constexpr int64_t kLeastTf32Rows = 8, kLeastTf32Products = 1 << 22;

}  // namespace

std::optional<RecurrentLayer> RecurrentLayer::of(const Problem& problem) {
  const Region& region = problem.region;
  const std::optional<Value> anchor = region.anchor(Op::recurrence);
  if (!anchor) return std::nullopt;
  const Node& node = region.graph[*anchor];
  const Shape& given = region.graph[node.operands[0]].type.shape;
  const auto fixed = [](Expr size) { return static_cast<int>(size.value()); };
  const Expr width = node.type.shape[3];
  const bool is_large =
      given[1].evaluate(problem.usual) >= kLeastTf32Rows &&
      (given[1] * given[2] * given[3] * width).evaluate(problem.usual) >= kLeastTf32Products;
  return RecurrentLayer{.anchor = *anchor,
                        .dtype = node.type.dtype,
                        .cell = node.text("cell"),
                        .tf32 = node.integer("tf32") != 0 && is_large,
                        .is_returned = std::ranges::count(region.outputs, Storage::caller) > 0,
                        .gates = fixed(given[3] / width),
                        .directions = fixed(given[2]),
                        .width = fixed(width),
                        .pitch = fixed(round_up(width, chunk_of(node.type.dtype))),
                        .steps = given[0],
                        .batch = given[1]};
}

std::vector<Constant> RecurrentLayer::constants() const {
  return {{"kCell", "recurrent::Cell::" + cell},
          {"kGates", gates},
          {"kDirections", directions},
          {"kWidth", width},
          {"kPitch", pitch},
          {"kIsCoarse", is_coarse()}};
}

RecurrentOperands::RecurrentOperands(const RecurrentLayer& layer, Emitter& emitter,
                                     Emitter::User user) {
  Builder& b = emitter.builder();
  const Node& node = b[layer.anchor];
  // `axis` has one run of units or several.
  const auto padded = [&](Value x, int axis) {
    if (layer.pitch == layer.width) return x;
    Shape shape = b.shape(x);
    const Shape axes = around_axis(shape, axis);
    const Expr runs = axes[1] / layer.width;
    x = b.reshape(x, {axes[0], runs, layer.width, axes[2]});
    shape[axis] = runs * layer.pitch;
    return b.reshape(b.pad(x, {axes[0], runs, layer.pitch, axes[2]}), shape);
  };

  const Value gates = padded(node.operands[0], 3);
  const auto is_whole = [&](Expr stride) { return is_multiple(stride, chunk_of(layer.dtype)); };
  std::optional<Emitter::Strided> view = emitter.view(gates, user);
  if (!view || view->strides[3] != 1 || !is_multiple(view->operand.offset, kAlignment) ||
      !std::ranges::all_of(std::span(view->strides).first(3), is_whole)) {
    view = {emitter.dense(gates, user), dense_strides(b.shape(gates))};
  }
  given = view->operand;
  sizes = {layer.steps, layer.batch, view->strides[0], view->strides[1], view->strides[2]};
  weights = emitter.dense(padded(padded(node.operands[1], 1), 2), user);
  bias = emitter.dense(padded(node.operands[2], 1), user);
  initial = emitter.dense(padded(node.operands[3], 3), user);

  Value whole = padded(layer.anchor, 3);
  // A loop that wrote to the caller's tensor would make all its calls outside the CUDA graph.
  if (user == Emitter::User::library && layer.is_returned) whole = b.add(Op::copy, {whole});
  emitter.replace(layer.anchor, b.slice(whole, 3, 0, layer.width));
  result = emitter.result(whole, user);
}

}  // namespace cupola::cuda
