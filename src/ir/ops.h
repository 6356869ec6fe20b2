#pragma once

#include <cstdint>
#include <string_view>

namespace cupola {

enum class Category : uint8_t {
  leaf,       ///< No operands.
  scalar,     ///< Elementwise, on operands of one shape.
  view,       ///< An index map over its operand: never a kernel of its own.
  movement,   ///< Picks each element from its operands.
  reduction,  ///< Combines elements along axes, which keep size 1.
  composite,  ///< Keeps its name through the passes, and decomposes before fusion.
  anchor,     ///< Stays whole, and heads a region.
};

/// What an op's result type follows from, and which dtypes a scalar op takes.
enum class Typing : uint8_t {
  custom,     ///< See infer.cpp.
  any,        ///< As its operands.
  floating,   ///< As its operands, which are floats.
  integral,   ///< As its operands, which are integers or booleans.
  predicate,  ///< Boolean.
};

// clang-format off
/// name, category, operands (-1: varies), typing, attributes. docs/ir.md gives the meanings.
#define CUPOLA_OPS(X) \
  X(input,        leaf,       0, custom,    "index") \
  X(weight,       leaf,       0, custom,    "name") \
  X(literal,      leaf,       0, custom,    "blank? value") \
  X(iota,         leaf,       0, custom,    "axis") \
  X(size,         leaf,       0, custom,    "of") \
  X(copy,         scalar,     1, any,       "") \
  X(cast,         scalar,     1, custom,    "") \
  X(quantize,     scalar,     1, custom,    "") \
  X(unpack,       scalar,     1, custom,    "") \
  X(neg,          scalar,     1, any,       "") \
  X(abs,          scalar,     1, any,       "") \
  X(sqrt,         scalar,     1, floating,  "") \
  X(rsqrt,        scalar,     1, floating,  "") \
  X(exp,          scalar,     1, floating,  "") \
  X(expm1,        scalar,     1, floating,  "") \
  X(log,          scalar,     1, floating,  "") \
  X(log1p,        scalar,     1, floating,  "") \
  X(sin,          scalar,     1, floating,  "") \
  X(cos,          scalar,     1, floating,  "") \
  X(tan,          scalar,     1, floating,  "") \
  X(asin,         scalar,     1, floating,  "") \
  X(acos,         scalar,     1, floating,  "") \
  X(atan,         scalar,     1, floating,  "") \
  X(sinh,         scalar,     1, floating,  "") \
  X(cosh,         scalar,     1, floating,  "") \
  X(asinh,        scalar,     1, floating,  "") \
  X(acosh,        scalar,     1, floating,  "") \
  X(atanh,        scalar,     1, floating,  "") \
  X(erfc,         scalar,     1, floating,  "") \
  X(exp2,         scalar,     1, floating,  "") \
  X(log2,         scalar,     1, floating,  "") \
  X(log10,        scalar,     1, floating,  "") \
  X(tanh,         scalar,     1, floating,  "") \
  X(erf,          scalar,     1, floating,  "") \
  X(sigmoid,      scalar,     1, floating,  "") \
  X(gelu,         scalar,     1, floating,  "") \
  X(floor,        scalar,     1, floating,  "") \
  X(ceil,         scalar,     1, floating,  "") \
  X(round,        scalar,     1, floating,  "") \
  X(trunc,        scalar,     1, floating,  "") \
  X(bit_not,      scalar,     1, integral,  "") \
  X(add,          scalar,     2, any,       "") \
  X(sub,          scalar,     2, any,       "") \
  X(mul,          scalar,     2, any,       "") \
  X(div,          scalar,     2, any,       "") \
  X(rem,          scalar,     2, any,       "") \
  X(pow,          scalar,     2, floating,  "") \
  X(atan2,        scalar,     2, floating,  "") \
  X(copysign,     scalar,     2, floating,  "") \
  X(min,          scalar,     2, any,       "") \
  X(max,          scalar,     2, any,       "") \
  X(bit_and,      scalar,     2, integral,  "") \
  X(bit_or,       scalar,     2, integral,  "") \
  X(bit_xor,      scalar,     2, integral,  "") \
  X(shift_left,   scalar,     2, integral,  "") \
  X(shift_right,  scalar,     2, integral,  "") \
  X(eq,           scalar,     2, predicate, "") \
  X(ne,           scalar,     2, predicate, "") \
  X(lt,           scalar,     2, predicate, "") \
  X(le,           scalar,     2, predicate, "") \
  X(where,        scalar,     3, custom,    "") \
  X(reshape,      view,       1, custom,    "") \
  X(permute,      view,       1, custom,    "order") \
  X(broadcast,    view,       1, custom,    "") \
  X(slice,        view,       1, custom,    "starts steps") \
  X(pad,          view,       1, custom,    "low") \
  X(unfold,       view,       1, custom,    "dilations strides") \
  X(concat,       movement,  -1, custom,    "axis") \
  X(gather,       movement,  -1, custom,    "") \
  X(nibbles,      movement,   1, custom,    "") \
  X(prefix,       movement,   2, custom,    "") \
  X(overwrite,    movement,   2, custom,    "") \
  X(reduce,       reduction,  1, custom,    "axes combine") \
  X(softmax,      composite,  1, floating,  "axes") \
  X(layer_norm,   composite,  1, floating,  "axes epsilon") \
  X(rms_norm,     composite,  1, floating,  "axes epsilon") \
  X(matmul,       anchor,     2, custom,    "tf32") \
  X(routed,       anchor,     3, custom,    "tf32") \
  X(convolution,  anchor,     2, custom,    "dilations groups padding strides sums_taps? tf32") \
  X(attention,    anchor,    -1, custom,    "causal edit? fill? future? replaces? safe? scale step? " \
                                            "tf32 top?") \
  X(pool,         anchor,     1, custom,    "combine dilations padding strides window") \
  X(resample,     anchor,    -1, custom,    "") \
  X(launch,       anchor,    -1, custom,    "blank grid kernel values writes") \
  X(written,      anchor,     1, custom,    "index") \
  X(recurrence,   anchor,     4, custom,    "cell tf32") \
  X(fourier,      anchor,     1, custom,    "axes transform") \
  X(scan,         anchor,     1, custom,    "axis combine") \
  X(compact,      anchor,     1, custom,    "") \
  X(sort,         anchor,     1, custom,    "descending ranks?") \
  X(search,       anchor,     2, custom,    "right") \
  X(bag,          anchor,    -1, custom,    "mode skipped") \
  X(scatter,      anchor,    -1, custom,    "combine ordered") \
  X(nms,          anchor,     3, custom,    "threshold") \
  X(roi_align,    anchor,     3, custom,    "samples")
// clang-format on

enum class Op : uint8_t {
#define CUPOLA_ENUMERATOR(name, ...) name,
  CUPOLA_OPS(CUPOLA_ENUMERATOR)
#undef CUPOLA_ENUMERATOR
};

struct OpInfo {
  std::string_view name;
  Category category;
  int operands;
  Typing typing;
  /// Their names in alphabetical order, between spaces. A node may lack one that ends in "?".
  std::string_view attributes;
};

const OpInfo& info(Op op);
Op parse_op(std::string_view name);
inline std::string_view format_as(Op op) { return info(op).name; }
inline Category category(Op op) { return info(op).category; }

}  // namespace cupola
