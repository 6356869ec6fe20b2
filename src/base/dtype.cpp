#include "base/dtype.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace cupola {
namespace {

struct Row {
  std::string_view name, long_name;
  int64_t size;
};

constexpr auto kRows = std::to_array<Row>({
    {"bool", "bool", 1},
    {"u8", "uint8", 1},
    {"i8", "int8", 1},
    {"i16", "int16", 2},
    {"i32", "int32", 4},
    {"i64", "int64", 8},
    {"f16", "float16", 2},
    {"bf16", "bfloat16", 2},
    {"f32", "float32", 4},
    {"f64", "float64", 8},
    {"e4m3", "float8_e4m3fn", 1},
    {"e5m2", "float8_e5m2", 1},
});

const Row& row(DType dtype) { return kRows[static_cast<size_t>(dtype)]; }

}  // namespace

std::string_view format_as(DType dtype) { return row(dtype).name; }
std::string_view long_name(DType dtype) { return row(dtype).long_name; }
int64_t size_of(DType dtype) { return row(dtype).size; }

DType parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kRows, name, &Row::name);
  require(found != kRows.end(), "unknown dtype {:?}", name);
  return static_cast<DType>(found - kRows.begin());
}

void to_json(Json& json, DType dtype) { json = format_as(dtype); }
void from_json(const Json& json, DType& dtype) { dtype = parse_dtype(json.get<std::string>()); }

}  // namespace cupola
