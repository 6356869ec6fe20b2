#include "ir/analysis.h"
#include "ir/phases.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// The constant for each channel that is added to a layer's result, if any.
std::optional<Value> bias_of(const Graph& graph, const Values& users,
                             const std::vector<bool>& constants) {
  for (Value user : users) {
    if (user == kResult || graph[user].op != Op::add) continue;
    for (Value term : graph[user].operands) {
      if (constants[look_through_views(graph, term)] && varies_by_channel_only(graph, term)) {
        return term;
      }
    }
  }
  return std::nullopt;
}

/// A constant of the old graph, which the rewrite may not have reached yet.
Value brought_forward(Rewriter& b, const Graph& graph, Value constant) {
  if (constant < b.current()) return b.mapped(constant);
  Values operands = graph[constant].operands;
  for (Value& operand : operands) operand = brought_forward(b, graph, operand);
  return b.clone(graph[constant], operands);
}

/// The sums of each channel's weights stay as they are, and their norms grow by `growth` at most.
/// So the filter itself tells whether summing its taps is a good fold.
Value folds_well(Builder& b, Value filter, std::optional<Value> bias, int64_t growth) {
  const DType dtype = b.dtype(filter);
  const Channels weights = Channels::of(b, filter);
  const double greatest = greatest_of(dtype) / static_cast<double>(growth);
  const Value holds =
      b.add(Op::bit_and, {rounds_well(b, weights, dtype), is_within(b, weights.norms, greatest)});
  if (!bias || !is_half(dtype)) return holds;
  return b.add(Op::bit_and, {holds, is_modest(b, channel_vector(b, *bias), weights, 4)});
}

}  // namespace

Graph allow_summed_taps(const Graph& graph, const PassContext& context) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph);
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const std::optional<Phases> phases = phases_of(b.graph(), node);
    if (!phases || !constants[graph[b.current()].operands[1]] ||
        is_narrow(b.dtype(node.operands[1])) || !is_float(node.type.dtype) ||
        b.type(node.operands[1]).elements() == 0) {
      return std::nullopt;
    }
    std::optional<Value> bias = bias_of(graph, users[b.current()], constants);
    if (bias) bias = brought_forward(b, graph, *bias);
    if (!assume(b, context, folds_well(b, node.operands[1], bias, phases->total()))) {
      return std::nullopt;
    }
    Attributes attributes = node.attributes;
    attributes["sums_taps"] = int64_t{1};
    return b.add(Op::convolution, node.operands, attributes);
  });
}

}  // namespace cupola
