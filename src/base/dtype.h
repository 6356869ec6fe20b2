#pragma once

#include <cstdint>
#include <string_view>

#include "base/json.h"

namespace cupola {

enum class DType : uint8_t { boolean, u8, i8, i16, i32, i64, f16, bf16, f32, f64, e4m3, e5m2 };

/// "bool", "u8", ..., "bf16": the spelling in printed IR and engine files.
std::string_view format_as(DType dtype);
/// "bool", "uint8", ..., "bfloat16": the spelling that users know.
std::string_view long_name(DType dtype);
DType parse_dtype(std::string_view name);
int64_t size_of(DType dtype);

inline bool is_float(DType dtype) { return dtype >= DType::f16; }
inline bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
inline bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }
/// Signed or not.
inline bool is_int8(DType dtype) { return dtype == DType::u8 || dtype == DType::i8; }
/// Whether quantised values may have this type.
inline bool is_narrow(DType dtype) { return is_int8(dtype) || is_fp8(dtype); }

/// The type that arithmetic on `dtype` is done in.
inline DType compute_type(DType dtype) {
  return is_half(dtype) || is_fp8(dtype) ? DType::f32 : dtype;
}
/// The type of a matmul or a convolution whose operands have `dtype`.
inline DType product_type(DType dtype) {
  if (is_fp8(dtype)) return DType::f32;
  return is_int8(dtype) ? DType::i32 : dtype;
}

void to_json(Json& json, DType dtype);
void from_json(const Json& json, DType& dtype);

}  // namespace cupola
