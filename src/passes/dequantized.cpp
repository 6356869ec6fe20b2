#include "passes/dequantized.h"

#include <algorithm>

#include "ir/analysis.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Either operand of a product may be the quantised one, so the search must be bounded. Views are
/// not counted.
constexpr int kMostSteps = 7;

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

std::optional<Dequantized> search(Builder& b, Value value, int steps_left, bool takes_offset) {
  const Node& node = b[value];
  const DType dtype = node.type.dtype;
  if (steps_left == 0 || !is_float(dtype) || is_fp8(dtype)) return std::nullopt;
  if (widens(b.graph(), node)) return Dequantized{node.operands[0]};
  const auto operand = [&](int i) {
    return search(b, node.operands[i], steps_left - 1, takes_offset);
  };

  if (category(node.op) == Category::view) {
    std::optional<Dequantized> found = search(b, node.operands[0], steps_left, takes_offset);
    if (!found) return std::nullopt;
    const auto apply = [&](Value& part) {
      Node view = node;
      view.operands = {part};
      part = simplest_view(b, view);
    };
    apply(found->stored);
    if (found->zero) apply(*found->zero);
    if (found->offset) apply(*found->offset);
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
      if (!found || !found->parts().empty()) return std::nullopt;
      found->zero = node.operands[1];
      return found;
    }
    case Op::add: {
      if (!takes_offset) return std::nullopt;
      std::optional<Dequantized> found = operand(0);
      if (!found || found->offset) return std::nullopt;
      found->offset = node.operands[1];
      return found;
    }
    case Op::mul:
      for (int side : {0, 1}) {
        std::optional<Dequantized> found = operand(side);
        if (!found || found->offset) continue;
        found->scales.push_back(node.operands[1 - side]);
        return found;
      }
      return std::nullopt;
    default: return std::nullopt;
  }
}

}  // namespace

Values Dequantized::parts() const {
  Values all = scales;
  if (zero) all.push_back(*zero);
  if (offset) all.push_back(*offset);
  return all;
}

std::optional<Dequantized> as_dequantized(Builder& b, Value value) {
  return search(b, value, kMostSteps, false);
}

std::optional<Dequantized> as_dequantized_weights(Builder& b, Value value) {
  return search(b, value, kMostSteps, true);
}

Value dequantize(Builder& b, const Dequantized& parts, Op widen, DType dtype) {
  const auto& [stored, zero, scales, offset] = parts;
  const DType first = zero ? b.dtype(*zero) : scales.empty() ? dtype : b.dtype(scales[0]);
  Value x = b.add(widen, {stored}, {}, {.dtype = first});
  const auto apply = [&](Op op, Value part) {
    x = b.add(op, {b.cast(x, b.dtype(part)), b.broadcast(part, b.shape(x))});
  };
  if (zero) apply(Op::sub, *zero);
  for (Value scale : scales) apply(Op::mul, scale);
  if (offset) apply(Op::add, *offset);
  return b.cast(x, dtype);
}

bool widens(const Graph& graph, const Node& node) {
  return (node.op == Op::cast || node.op == Op::unpack) && is_float(node.type.dtype) &&
         !is_fp8(node.type.dtype) && is_narrow(graph[node.operands[0]].type.dtype);
}

bool multiplies_fp8(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return multiplies_narrow(graph, node) && is_float(node.type.dtype);
  });
}

Value widened(Builder& b, Value part) {
  const DType wide = compute_type(b.dtype(part));
  if (b[part].op != Op::literal) return b.cast(part, wide);
  return b.literal(b[part].real("value"), {wide, b.shape(part)});
}

Value compact(Builder& b, Value value) {
  const Value source = look_through(b.graph(), value, is_unpadded_view);
  if (b.type(source).elements() != 1) return without_repeats(b, value);
  return simplest_reshape(b, source, Shape(b.type(value).rank(), 1));
}

}  // namespace cupola
