// With x = (q - zero) * s and weights w * t, a layer is (q w - zero * sum(w)) * s * t, as long as
// no scale and no zero point changes along the depth.

#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Sums of more products might not fit 32 bits.
constexpr int64_t kDeepest = INT32_MAX / (255 * 128);

class Layer {
 public:
  Layer(Rewriter& b, const PassContext& context, const Node& node)
      : b_(b), context_(context), node_(node), wide_(compute_type(node.type.dtype)) {}

  std::optional<Value> in_integers() {
    const std::optional<Dequantized> left = as_dequantized(b_, node_.operands[0]),
                                     right = as_dequantized(b_, node_.operands[1]);
    if (!left || !right || !can_multiply(*left, *right)) return std::nullopt;
    const std::optional<Values> by_row = outside_sums(left->scales),
                                by_column = outside_sums(right->scales),
                                zero = outside_sums(left->zero ? Values{*left->zero} : Values{});
    if (!by_row || !by_column || !zero) return std::nullopt;
    const std::optional<Value> weights = centred(*right);
    if (!weights) return std::nullopt;

    Node layer = node_;
    layer.operands = {left->stored, *weights};
    layer.attributes["tf32"] = int64_t{0};
    if (!zero->empty() && !pad_with(layer, zero->front())) return std::nullopt;
    Value sums = b_.cast(b_.clone(layer, layer.operands), wide_);
    if (!zero->empty()) {
      const Value totals = b_.reduce(Op::add, b_.cast(*weights, DType::i32), depth_axes(*weights));
      sums = with(Op::sub, sums, product(as_columns(b_.cast(totals, wide_)), zero->front()));
    }
    return b_.cast(scaled(sums, *by_row, *by_column), node_.type.dtype);
  }

 private:
  [[nodiscard]] bool can_multiply(const Dequantized& left, const Dequantized& right) const {
    const DType by = b_.dtype(right.stored);
    if (is_int8(b_.dtype(left.stored))) {
      return is_int8(by) && is_less(depth_of(right.stored), kDeepest + 1);
    }
    // Only tensor cores gain by FP8, and they have no use for a few channels to a group.
    const bool is_dense = node_.op == Op::matmul || node_.integer("groups") == 1;
    return is_fp8(by) && !left.zero && !right.zero && is_dense;
  }

  /// The axes of a factor that a sum goes along. For an image, that is all but the batch.
  [[nodiscard]] Ints depth_axes(Value factor) const {
    const Ints all = identity_order(b_.type(factor).rank());
    return {node_.op == Op::matmul ? all.end() - 1 : all.begin() + 1, all.end()};
  }

  [[nodiscard]] Expr depth_of(Value factor) const {
    Expr depth = 1;
    for (int64_t axis : depth_axes(factor)) depth = depth * b_.shape(factor)[axis];
    return depth;
  }

  Value widened(Value part) { return b_.cast(cupola::widened(b_, part), wide_); }

  /// Each of `parts` compact and wide, unless one changes along the depth.
  std::optional<Values> outside_sums(Values parts) {
    for (Value& part : parts) {
      part = widened(compact(b_, part));
      if (depth_of(part) != 1) return std::nullopt;
    }
    return parts;
  }

  /// A compact part of the weights, turned to go with the result.
  Value as_columns(Value part) {
    const Shape& own = b_.shape(part);
    Shape shape(node_.type.rank(), 1);
    if (node_.op == Op::matmul) std::copy(own.begin(), own.end() - 2, shape.begin());
    shape.back() = node_.op == Op::matmul ? own.end()[-2] : own[0];
    return simplest_reshape(b_, part, shape);
  }

  /// `whole` in a narrow dtype, if it is a constant that is the same there.
  std::optional<Value> narrowed(Value whole, DType dtype) {
    const Value narrow = b_.add(Op::quantize, {whole}, {}, {.dtype = dtype});
    const bool fits = constants_of(b_.graph())[whole] &&
                      assume(b_, context_, b_.add(Op::eq, {b_.cast(narrow, wide_), whole}));
    return fits ? std::optional(narrow) : std::nullopt;
  }

  /// The weights less their zero points, signed.
  std::optional<Value> centred(const Dequantized& weights) {
    if (!weights.zero && b_.dtype(weights.stored) != DType::u8) return weights.stored;
    Value whole = b_.cast(weights.stored, wide_);
    if (weights.zero) whole = b_.add(Op::sub, {whole, widened(*weights.zero)});
    return narrowed(whole, DType::i8);
  }

  /// Puts a convolution's padding round its image, where it must be the zero point.
  bool pad_with(Node& layer, Value zero) {
    if (layer.op == Op::matmul) return true;
    const Shape padding = layer.sizes("padding");
    if (std::ranges::count(padding, Expr(0)) == std::ssize(padding)) return true;
    Value& image = layer.operands[0];
    const std::optional<Value> point = narrowed(zero, b_.dtype(image));
    if (!point) return false;
    Shape shape = b_.shape(image), low(shape.size());
    for (size_t i = 0; i < padding.size(); ++i) {
      low[i + 1] = padding[i];
      shape[i + 1] = shape[i + 1] + padding[i] * 2;
    }
    const Value wrapped = with(Op::sub, image, *point);
    image = with(Op::add, b_.add(Op::pad, {wrapped}, {{"low", low}}, {.shape = shape}), *point);
    layer.attributes["padding"] = Shape(padding.size());
    return true;
  }

  Value with(Op op, Value x, Value part) {
    return b_.add(op, {x, b_.broadcast(part, b_.shape(x))});
  }

  /// Of two compact parts that go with the result.
  Value product(Value first, Value second) {
    Shape shape = b_.shape(first);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) shape[axis] = b_.shape(second)[axis];
    }
    return with(Op::mul, b_.broadcast(first, shape), second);
  }

  /// The constant scales become one.
  Value scaled(Value sums, const Values& by_row, Values by_column) {
    const std::vector<bool> constants = constants_of(b_.graph());
    for (Value& scale : by_column) scale = as_columns(scale);
    for (Value scale : by_row) {
      if (constants[scale] && b_.type(scale).elements() == 1) {
        by_column.push_back(scale);
      } else {
        sums = with(Op::mul, sums, scale);
      }
    }
    if (by_column.empty()) return sums;
    Value joined = by_column[0];
    for (Value scale : std::span(by_column).subspan(1)) joined = product(joined, scale);
    return with(Op::mul, sums, joined);
  }

  Rewriter& b_;
  const PassContext& context_;
  const Node& node_;
  const DType wide_;
};

}  // namespace

Graph multiply_integers(const Graph& graph, const PassContext& context) {
  const std::vector<bool> constants = constants_of(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::matmul && node.op != Op::convolution) return std::nullopt;
    const Values& old = graph[b.current()].operands;
    if (constants[old[0]] || !constants[old[1]]) return std::nullopt;
    return Layer(b, context, node).in_integers();
  });
}

}  // namespace cupola
