#include "plan/variants.h"

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"

namespace cupola {
namespace {

/// A product with more arithmetic than this fills the GPU.
constexpr int64_t kFillingFlops = 4'000'000'000;
/// By how much the work grows, up to the end of the first variant and to the second one's sizes.
constexpr double kUsualGrowth = 4, kLargeGrowth = 16;

/// The arithmetic of the graph's largest product.
int64_t most_flops(const Graph& graph, const Bindings& sizes) {
  int64_t most = 0;
  for (const Node& node : graph.nodes) {
    if (node.op != Op::attention) most = std::max(most, flop_count(graph, node).evaluate(sizes));
  }
  return most;
}

}  // namespace

std::optional<LargerSizes> larger_sizes(const Graph& graph, const Bindings& usual) {
  const std::vector<Expr> symbols = symbols_of(graph);
  LargerSizes larger{{}, usual};
  for (Expr symbol : symbols) {
    const auto grown = [&](double growth) {
      const double own = std::pow(growth, 1. / static_cast<double>(symbols.size()));
      const auto size = static_cast<double>(usual.at(symbol.name()));
      return std::min(symbol.range().max, static_cast<int64_t>(std::ceil(size * own)));
    };
    larger.usual_guard[symbol.name()] = {symbol.range().min, grown(kUsualGrowth)};
    larger.tuned_at[symbol.name()] = grown(kLargeGrowth);
  }
  const int64_t small = most_flops(graph, usual), large = most_flops(graph, larger.tuned_at);
  const bool is_worthwhile = small < kFillingFlops && large > kFillingFlops / 8 &&
                             static_cast<double>(large) > kUsualGrowth * static_cast<double>(small);
  return is_worthwhile ? std::optional(larger) : std::nullopt;
}

void add_variants(Planned& planned, Planned other) {
  std::vector<Weight>& weights = planned.plan.weights;
  std::map<std::string, int> known;
  for (int i = 0; i < std::ssize(weights); ++i) known[Json(weights[i]).dump()] = i;
  std::vector<int> renumbered;
  for (Weight& weight : other.plan.weights) {
    const auto [entry, is_new] = known.try_emplace(Json(weight).dump(), weights.size());
    if (is_new) weights.push_back(std::move(weight));
    renumbered.push_back(entry->second);
  }
  for (Variant& variant : other.plan.variants) {
    for (Step& step : variant.steps) {
      for (Operand& operand : step.operands) {
        if (operand.space == Operand::Space::weight) operand.index = renumbered[operand.index];
      }
    }
    planned.plan.variants.push_back(std::move(variant));
  }
  planned.binaries.merge(other.binaries);
}

}  // namespace cupola
