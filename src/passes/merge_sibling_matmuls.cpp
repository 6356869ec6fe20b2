#include <algorithm>
#include <cmath>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/rotations.h"
#include "passes/siblings.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A scalar op that finishes a layer: its bias, and before that, for eight bits, a cast or a scale.
/// Last may come the `where` that puts back the NaNs of marked rows.
struct Step {
  Op op;
  DType dtype;
  std::optional<Value> by_row = {};  ///< Its scale or its condition, if that is one for each row.

  auto operator<=>(const Step&) const = default;
};

/// A matmul by constant weights and its steps, in the old graph.
struct Projection {
  Value matmul, weights, result;
  std::vector<Step> steps = {};
  Values vectors = {};  ///< The other operands of the other steps, which differ by channel only.
};

/// What `value` repeats along the columns, if it does.
std::optional<Value> for_each_row(const Graph& graph, Value value) {
  const Node& node = graph[value];
  const bool repeats = node.op == Op::broadcast && graph[node.operands[0]].type.shape.back() == 1;
  return repeats ? std::optional(node.operands[0]) : std::nullopt;
}

bool is_nan(const Node& node) {
  return node.op == Op::literal && is_float(node.type.dtype) && std::isnan(node.real("value"));
}

/// Adds the one reader of a projection's result to it, if that is a step.
bool take_step(Projection& projection, const Graph& graph, const Values& readers,
               const std::vector<bool>& constants) {
  if (readers.size() != 1 || readers[0] == kResult) return false;
  const Node& node = graph[readers[0]];
  const bool is_first = node.operands[0] == projection.result;
  const Op last = projection.steps.empty() ? Op::matmul : projection.steps.back().op;
  const bool scales =
      is_narrow(graph[projection.weights].type.dtype) &&
      !is_half(graph[projection.result].type.dtype) &&
      compute_type(node.type.dtype) == DType::f32 && !is_narrow(node.type.dtype) &&
      (node.op == Op::cast || node.op == Op::mul || (node.op == Op::sub && is_first));

  Step step{node.op, node.type.dtype};
  if (node.op == Op::where) {
    step.by_row = for_each_row(graph, node.operands[0]);
    if (!step.by_row || !is_nan(graph[node.operands[2]])) return false;
  } else if (last == Op::add || last == Op::where || (!scales && node.op != Op::add)) {
    return false;
  } else if (node.op != Op::cast) {
    const Value other = node.operands[is_first ? 1 : 0];
    if ((scales && graph[other].op == Op::literal) ||
        (constants[look_through_views(graph, other)] && varies_by_channel_only(graph, other))) {
      projection.vectors.push_back(other);
    } else {
      step.by_row = for_each_row(graph, other);
      if (!scales || !step.by_row) return false;
    }
  }
  projection.steps.push_back(step);
  projection.result = readers[0];
  return true;
}

/// Projections of one input with one precision, by the first of them.
std::map<Value, std::vector<Projection>> find_families(const Graph& graph,
                                                       const PassContext& context) {
  const std::vector<Values> users = users_of(graph);
  const std::vector<bool> constants = constants_of(graph), is_rotated = ahead_of_rotations(graph);
  std::map<std::tuple<Value, int64_t, DType, std::vector<Step>>, std::vector<Projection>> by_input;
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (node.op != Op::matmul || constants[value]) continue;
    const Value weights = node.operands[1];
    const auto is_in_call = [&](Value user) { return user == kResult || !constants[user]; };
    if (!constants[weights] || graph[weights].type.rank() != 2 ||
        std::ranges::count_if(users[weights], is_in_call) > 1 || context.is_live(graph, weights)) {
      continue;
    }

    Projection projection{value, weights, value};
    while (take_step(projection, graph, users[projection.result], constants)) {
    }
    // Scalar work that follows a slice of the merged product could no longer be its epilogue, and
    // a slice that starts off a 16-byte boundary would slow whatever reads it. What is
    // rotated must be stored in any case.
    const bool has_epilogue = std::ranges::any_of(users[projection.result], [&](Value user) {
      return user == kResult ||
             (category(graph[user].op) == Category::scalar && !is_rotated[projection.result]);
    });
    if (has_epilogue || !is_multiple(node.type.shape.back(), 8)) continue;
    by_input[{node.operands[0], node.integer("tf32"), graph[weights].type.dtype, projection.steps}]
        .push_back(projection);
  }
  std::map<Value, std::vector<Projection>> families;
  for (auto& [key, family] : by_input) {
    if (family.size() > 1) families[family[0].matmul] = family;
  }
  return families;
}

/// The steps of a whole family, on its one matmul.
Value finish(Rewriter& b, const Graph& graph, const std::vector<Projection>& family, Value merged) {
  size_t vector = 0;
  for (const auto& [op, dtype, by_row] : family[0].steps) {
    if (op == Op::cast) {
      merged = b.cast(merged, dtype);
      continue;
    }
    const auto joined = [&] {
      Values parts;
      for (const Projection& projection : family) {
        const Value part = projection.vectors[vector];
        const Node& node = graph[part];
        parts.push_back(node.op == Op::literal ? b.add(Op::literal, {}, node.attributes,
                                                       {node.type.dtype, {node.type.shape.back()}})
                                               : channel_vector(b, copy_constant(b, graph, part)));
      }
      ++vector;
      return b.concat(parts, 0);
    };
    const Value other =
        b.broadcast(by_row ? copy_constant(b, graph, *by_row) : joined(), b.shape(merged));
    merged = op == Op::where ? b.add(op, {other, merged, b.literal(NAN, b.type(merged))})
                             : b.add(op, {merged, other});
  }
  return merged;
}

}  // namespace

Graph merge_sibling_matmuls(const Graph& graph, const PassContext& context) {
  const auto families = find_families(graph, context);
  std::map<Value, Value> slices;  // The new value of each projection's result.

  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (const auto found = families.find(b.current()); found != families.end()) {
      Values weights;
      for (const Projection& projection : found->second)
        weights.push_back(copy_constant(b, graph, projection.weights));
      const Value merged =
          finish(b, graph, found->second, b.clone(node, {node.operands[0], b.concat(weights, 0)}));
      Expr start = 0;
      for (const Projection& projection : found->second) {
        const Expr width = graph[projection.result].type.shape.back();
        slices[projection.result] = b.slice(merged, node.type.rank() - 1, start, width);
        start = start + width;
      }
    }
    const auto slice = slices.find(b.current());
    return slice == slices.end() ? std::nullopt : std::optional(slice->second);
  });
}

}  // namespace cupola
