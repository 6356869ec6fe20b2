#include "passes/mask_folder.h"

#include <cmath>

#include "passes/guards.h"
#include "passes/masks.h"
#include "passes/views.h"

namespace cupola {
namespace {

using Replaces = Masking::Replaces;

}  // namespace

void MaskFolder::add(Value term, std::optional<double> to_future) {
  if (keeps_) {
    hidden_ = apply(Op::add, {hidden_, term});
    // The kernel would add the two without rounding their sum to 16 bits.
    const bool rounds_alike = !is_half(b_.dtype(term)) || std::isinf(fill_.value_or(0));
    if (!rounds_alike || (bias_ && replaces_ == Replaces::score)) fill_.reset();
    replaces_ = Replaces::product;
  }
  future_bias_ = bias_ ? std::nullopt : to_future;
  bias_ = bias_ ? apply(Op::add, {wide(*bias_), wide(term)}) : term;
}

void MaskFolder::subtract(Value term) { add(apply(Op::neg, {term})); }

void MaskFolder::scale(Op op, Operand factor) {
  const DType dtype = b_.dtype(factor.value);
  const auto scaled = [&](std::optional<double> x, DType as) -> std::optional<double> {
    if (!x || !factor.number) return std::nullopt;
    return rounded(op == Op::mul ? *x * *factor.number : *x / *factor.number, as);
  };
  if (bias_) {
    const Value bias = wide(*bias_);
    bias_ = apply(
        op, {bias, factor.number ? b_.literal(*factor.number, b_.type(bias)) : wide(factor.value)});
  }
  future_bias_ = scaled(future_bias_, compute_type(dtype));
  if (keeps_) hidden_ = apply(op, {hidden_, factor.value});
  fill_ = scaled(fill_, dtype);
}

void MaskFolder::cast(DType dtype) {
  if (keeps_) hidden_ = converted(hidden_, dtype);
  if (fill_) fill_ = rounded(*fill_, dtype);
  if (replaces_ == Replaces::product && is_half(dtype)) fill_.reset();
}

void MaskFolder::select(Value mask, bool keeps, bool is_causal, Operand fill) {
  const DType dtype = b_.dtype(fill.value);
  const Value kept = keeps ? mask : apply(Op::bit_not, {mask});
  const auto narrow = [&](std::optional<Value>& so_far) {
    so_far = so_far ? apply(Op::bit_and, {*so_far, kept}) : kept;
  };
  if (fill.number) fill.number = rounded(*fill.number, dtype);
  const bool is_alike = !keeps_ || (fill_ == fill.number && replaces_ == Replaces::score);
  fill_ = is_alike ? fill.number : std::nullopt;
  is_fill_lowest_ = fill_ && *fill_ <= -greatest_of(dtype);
  hidden_ = keeps_ ? apply(Op::where, {kept, hidden_, fill.value}) : fill.value;
  narrow(keeps_);
  if (!is_causal) narrow(keeps_besides_causal_);
  hides_future_ |= is_causal;
}

std::pair<Masking, bool> MaskFolder::finish(const Shape& shape) {
  Masking masking{.bias = bias_, .is_safe = false};
  bool is_causal = false;
  if (keeps_) {
    masking.fill = fill_.value_or(0);
    masking.replaces = fill_ ? replaces_ : Replaces::product;
    if (!fill_) {
      const Value hidden = wide(hidden_);
      masking.bias = apply(
          Op::where, {*keeps_, bias_ ? wide(*bias_) : b_.literal(0, b_.type(hidden)), hidden});
    }
    // Later keys can be skipped if they never have any weight. Under a finite fill they do, in a
    // row whose other scores are as low.
    const bool is_alone = !bias_ && !keeps_besides_causal_;
    is_causal = hides_future_ && masking.replaces == Replaces::score && masking.fill < 0 &&
                (std::isinf(masking.fill) || (is_fill_lowest_ && is_alone));
    masking.hides_future = !is_causal && !keeps_besides_causal_;
    if (!masking.hides_future) masking.mask = is_causal ? keeps_besides_causal_ : keeps_;
  } else if (future_bias_) {
    masking = {.hides_future = true, .fill = *future_bias_, .is_safe = false};
  }
  if (masking.mask) masking.mask = b_.reshape(*masking.mask, shape);
  if (masking.bias) masking.bias = b_.reshape(*masking.bias, shape);
  return {masking, is_causal};
}

Value MaskFolder::apply(Op op, Values operands) {
  Shape shape;
  for (Value x : operands) shape = b_.shape(x).size() > shape.size() ? b_.shape(x) : shape;
  Shape needed(shape.size(), 1);
  for (Value& x : operands) {
    x = without_repeats(b_, simplest_reshape(b_, x, shape));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (b_.shape(x)[axis] != 1) needed[axis] = shape[axis];
    }
  }
  for (Value& x : operands) x = b_.broadcast(x, needed);
  return b_.broadcast(b_.add(op, operands), shape);
}

Value MaskFolder::converted(Value x, DType dtype) {
  return b_.broadcast(b_.cast(without_repeats(b_, x), dtype), b_.shape(x));
}

}  // namespace cupola
