#include "ir/ops.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace cupola {
namespace {

#define CUPOLA_ROW(name, category, operands, typing, attributes) \
  OpInfo{#name, Category::category, operands, Typing::typing, attributes},
constexpr std::array kOps{CUPOLA_OPS(CUPOLA_ROW)};
#undef CUPOLA_ROW

}  // namespace

const OpInfo& info(Op op) { return kOps[static_cast<size_t>(op)]; }

Op parse_op(std::string_view name) {
  const auto* found = std::ranges::find(kOps, name, &OpInfo::name);
  require(found != kOps.end(), "unknown op {:?}", name);
  return static_cast<Op>(found - kOps.begin());
}

}  // namespace cupola
