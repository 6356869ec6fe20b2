#include "plan/agreement.h"

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"

namespace cupola {
namespace {

/// The error that the coarsest arithmetic in a region may leave in a typical element.
double tolerance(const Graph& region) {
  double most = 1e-11;
  for (const Node& node : region.nodes) {
    const bool tf32 = node.attributes.contains("tf32") && node.integer("tf32") != 0;
    if (node.type.dtype == DType::f32) most = std::max(most, tf32 ? 1e-3 : 2e-5);
    // Tensor cores sum products of FP8 in about as many bits as float16 has.
    if (node.type.dtype == DType::f16 || is_fp8(node.type.dtype)) most = std::max(most, 1e-3);
    if (node.type.dtype == DType::bf16) most = std::max(most, 8e-3);
  }
  return most;
}

/// Whether a rounding in an operand can now and then change the result by any amount.
bool is_unstable(const Node& node) {
  switch (node.op) {
    case Op::div:
    case Op::rem:
    case Op::sqrt:
    case Op::rsqrt:
    case Op::log:
    case Op::log1p:
    case Op::pow:
    case Op::floor:
    case Op::ceil:
    case Op::round:
    case Op::quantize:
    case Op::trunc: return true;
    case Op::cast: return !is_float(node.type.dtype) || is_fp8(node.type.dtype);
    default: return info(node.op).typing == Typing::predicate;
  }
}

/// Whether a region has integer products, and no sum of floats whose order could change a rounding.
bool has_exact_sums(const Graph& region) {
  const auto sums_floats = [](const Node& node) {
    return is_head(node) && is_float(node.type.dtype);
  };
  const auto is_product = [](const Node& node) {
    return node.op == Op::matmul || node.op == Op::convolution;
  };
  return std::ranges::any_of(region.nodes, is_product) &&
         std::ranges::none_of(region.nodes, sums_floats);
}

}  // namespace

bool agrees(const Graph& region, const Samples& candidate, const Samples& reference) {
  const auto has_floats = [](const Node& node) { return is_float(node.type.dtype); };
  if (std::ranges::none_of(region.nodes, has_floats)) return candidate == reference;
  const double slight = tolerance(region);
  const double gross_share =
      std::ranges::any_of(region.nodes, is_unstable) && !has_exact_sums(region) ? 0.02 : 0;
  for (size_t output = 0; output < reference.size(); ++output) {
    const std::vector<double>&want = reference[output], &got = candidate[output];
    const auto count = static_cast<double>(want.size());
    double typical = 0;
    for (double value : want) typical += std::isfinite(value) ? std::abs(value) / count : 0;

    // A multiply-add rounds once, so a quantised value next to a tie may be its neighbour.
    const double step = is_int8(region[region.outputs[output]].type.dtype) ? 1 : 0;
    // Gross errors are those of indexing, and many slight ones are those of precision.
    double gross = 0, imprecise = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
      const double error = std::abs(got[i] - want[i]) / (std::abs(want[i]) + typical);
      gross += error <= 0.02 + 20 * slight || std::abs(got[i] - want[i]) <= step ? 0 : 1;
      imprecise += error <= slight ? 0 : 1;
    }
    if (gross > gross_share * count || imprecise > 0.2 * count + 2) return false;
  }
  return true;
}

bool keeps_nans(const Samples& candidate, const Samples& reference) {
  const auto kept = [](double got, double want) { return std::isnan(got) || !std::isnan(want); };
  return std::ranges::equal(candidate, reference, [&](const auto& got, const auto& want) {
    return std::ranges::equal(got, want, kept);
  });
}

}  // namespace cupola
