#include "passes/dequantized.h"

#include "ir/analysis.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Either operand of a product may be the quantised one, so the search must be bounded.
constexpr int kMostNodes = 10;

std::optional<Dequantized> search(Builder& b, Value value, int nodes_left) {
  const Node& node = b[value];
  if (nodes_left == 0 || !is_float(node.type.dtype)) return std::nullopt;
  if (widens(b.graph(), node)) return Dequantized{node.operands[0]};
  const auto operand = [&](int i) { return search(b, node.operands[i], nodes_left - 1); };

  if (is_unpadded_view(node)) {
    std::optional<Dequantized> found = operand(0);
    if (!found) return std::nullopt;
    const auto apply = [&](Value& part) {
      Node view = node;
      view.operands = {part};
      part = simplest_view(b, view);
    };
    apply(found->stored);
    if (found->zero) apply(*found->zero);
    for (Value& scale : found->scales) apply(scale);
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
  return search(b, value, kMostNodes);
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
