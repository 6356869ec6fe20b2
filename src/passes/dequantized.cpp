#include "passes/dequantized.h"

#include "ir/analysis.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Either operand of a product may be the quantised one, so the search must be bounded. Views are
/// not counted.
constexpr int kMostSteps = 6;

/// A scale that goes on into the padding, if it is the same along the padded axes. All that it
/// meets there is zero.
std::optional<Value> over_padding(Builder& b, Value scale, const Node& pad) {
  const Value few = compact(b, scale);
  for (size_t axis = 0; axis < pad.type.shape.size(); ++axis) {
    const bool is_padded =
        pad.sizes("low")[axis] != 0 || pad.type.shape[axis] != b.shape(scale)[axis];
    if (is_padded && b.shape(few)[axis] != 1) return std::nullopt;
  }
  return b.broadcast(few, pad.type.shape);
}

std::optional<Dequantized> search(Builder& b, Value value, int steps_left) {
  const Node& node = b[value];
  if (steps_left == 0 || !is_float(node.type.dtype)) return std::nullopt;
  if (widens(b.graph(), node)) return Dequantized{node.operands[0]};
  const auto operand = [&](int i) { return search(b, node.operands[i], steps_left - 1); };

  if (category(node.op) == Category::view) {
    std::optional<Dequantized> found = search(b, node.operands[0], steps_left);
    if (!found) return std::nullopt;
    const auto apply = [&](Value& part) {
      Node view = node;
      view.operands = {part};
      part = simplest_view(b, view);
    };
    apply(found->stored);
    if (found->zero) apply(*found->zero);
    for (Value& scale : found->scales) {
      if (const auto spread = node.op == Op::pad ? over_padding(b, scale, node) : std::nullopt) {
        scale = *spread;
      } else {
        apply(scale);
      }
    }
    return found;
  }
  switch (node.op) {
    case Op::cast: return operand(0);
    case Op::sub: {
      std::optional<Dequantized> found = operand(0);
      if (!found || found->zero || !found->scales.empty()) return std::nullopt;
      found->zero = node.operands[1];
      return found;
    }
    case Op::mul:
      for (int side : {0, 1}) {
        std::optional<Dequantized> found = operand(side);
        if (!found) continue;
        found->scales.push_back(node.operands[1 - side]);
        return found;
      }
      return std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

std::optional<Dequantized> as_dequantized(Builder& b, Value value) {
  return search(b, value, kMostSteps);
}

Value dequantize(Builder& b, const Dequantized& parts, Op widen, DType dtype) {
  const auto& [stored, zero, scales] = parts;
  const DType first = zero ? b.dtype(*zero) : scales.empty() ? dtype : b.dtype(scales[0]);
  Value x = b.add(widen, {stored}, {}, {.dtype = first});
  const auto apply = [&](Op op, Value part) {
    x = b.add(op, {b.cast(x, b.dtype(part)), b.broadcast(part, b.shape(x))});
  };
  if (zero) apply(Op::sub, *zero);
  for (Value scale : scales) apply(Op::mul, scale);
  return b.cast(x, dtype);
}

bool widens(const Graph& graph, const Node& node) {
  return (node.op == Op::cast || node.op == Op::unpack) && is_float(node.type.dtype) &&
         is_narrow(graph[node.operands[0]].type.dtype);
}

Value compact(Builder& b, Value value) {
  const Value source = look_through(b.graph(), value, is_unpadded_view);
  if (b.type(source).elements() != 1) return without_repeats(b, value);
  return simplest_reshape(b, source, Shape(b.type(value).rank(), 1));
}

}  // namespace cupola
