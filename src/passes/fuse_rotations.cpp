// A rotation after a norm reads each normalised element at two places, so the norm would have to
// be stored. Here the other place is normalised again, from the norm's own input, with its halves
// swapped. All the work is then elementwise in the norm's shape, and joins its kernel.

#include <algorithm>
#include <set>

#include "fuse/decompose.h"
#include "ir/edit.h"
#include "ir/rewrite.h"
#include "passes/halves.h"
#include "passes/passes.h"
#include "passes/rotations.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// With up to this many rows, or one token at a time, the projection's own kernel can rotate.
constexpr int64_t kFewRows = 32;

bool keeps_place(const Node& node) {
  return node.op == Op::reshape || category(node.op) == Category::scalar;
}

/// Whether `value` repeats one number along each row.
bool is_statistic(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.op != Op::broadcast) return false;
  Shape shape = node.type.shape;
  shape.back() = 1;
  return graph[node.operands[0]].type.shape == shape;
}

/// Whether `node` is a norm of rows, or applies one that the model has spelled out.
bool is_norm(const Graph& graph, const Node& node) {
  if (node.op == Op::rms_norm || node.op == Op::layer_norm)
    return node.ints("axes") == Ints{node.type.rank() - 1};
  if ((node.op != Op::mul && node.op != Op::div) || !is_statistic(graph, node.operands[1]))
    return false;
  const auto is_scalar = [](const Node& each) { return category(each.op) == Category::scalar; };
  const Node& sum = graph[look_through(graph, graph[node.operands[1]].operands[0], is_scalar)];
  const auto rows_of = [&](Value value) { return look_through(graph, value, keeps_place); };
  return sum.op == Op::reduce && graph[sum.operands[0]].type.shape == node.type.shape &&
         rows_of(sum.operands[0]) == rows_of(node.operands[0]);
}

/// The norm that the source of a rotation is scalar work on.
std::optional<Value> norm_before(const Graph& graph, const Rotation& rotation) {
  Value value = rotation.source;
  while (!is_norm(graph, graph[value])) {
    const std::optional<Value> next = heads_under(graph, value);
    if (!next || !keeps_place(graph[value])) return std::nullopt;
    value = *next;
  }
  const Expr row = graph[value].type.shape.back();
  const bool has_both_halves =
      row.is_constant() && is_multiple(row, graph[rotation.source].type.shape.back());
  return has_both_halves ? std::optional(value) : std::nullopt;
}

/// Rebuilds the work from a norm's statistics on, through a rotation, in the norm's `shape`.
class Restater {
 public:
  Restater(Builder& b, const Rotation& rotation, Shape shape)
      : b_(b), rotation_(rotation), shape_(std::move(shape)), halves_(shape_) {
    const Expr whole = b.shape(rotation.source).back();
    halves_.back() = shape_.back() / whole;
    halves_.insert(halves_.end(), {2, whole / 2});
  }

  Value restated(Value value, bool is_swapped = false) {
    const auto [entry, is_new] = known_.try_emplace({value, is_swapped});
    if (is_new) entry->second = build(value, is_swapped);
    return entry->second;
  }

 private:
  Value build(Value value, bool is_swapped) {
    const Node& node = b_[value];
    if (value == rotation_.concat) {
      return b_.add(Op::where,
                    {is_in_first_half(), part(node.operands[0], 0), part(node.operands[1], 1)});
    }
    if (is_row_statistic(value)) return value;
    if (!follows_norm(value)) {
      value = simplest_reshape(b_, value, shape_);
      return is_swapped ? swapped(value) : value;
    }
    if (node.op == Op::reshape) return restated(node.operands[0], is_swapped);
    return with_operands(node, [&](Value operand) { return restated(operand, is_swapped); });
  }

  /// What `value`, which goes into half number `which` of the concat, is in that half.
  Value part(Value value, int which) {
    const Node& node = b_[value];
    if (is_half(value, which)) return restated(rotation_.source);
    if (is_half(value, 1 - which)) return restated(rotation_.source, true);
    if (reads_half(value))
      return with_operands(node, [&](Value operand) { return part(operand, which); });
    Shape one_half = halves_;
    one_half.end()[-2] = 1;
    return b_.reshape(b_.broadcast(simplest_reshape(b_, value, one_half), halves_), shape_);
  }

  Value with_operands(Node node, const std::function<Value(Value)>& restate) {
    for (Value& operand : node.operands) operand = restate(operand);
    node.type.shape = shape_;
    b_.origin = node.origin;
    return b_.clone(node, node.operands);
  }

  Value swapped(Value x) {
    Shape starts(halves_.size()), steps(halves_.size(), 1);
    starts.end()[-2] = 1;
    steps.end()[-2] = -1;
    x = b_.add(Op::slice, {b_.reshape(x, halves_)}, {{"starts", starts}, {"steps", steps}},
               {.shape = halves_});
    return b_.reshape(x, shape_);
  }

  Value is_in_first_half() {
    const Type type{DType::i64, {halves_.end() - 3, halves_.end()}};
    const Value half = b_.add(Op::iota, {}, {{"axis", int64_t{1}}}, type);
    return b_.broadcast(b_.reshape(b_.add(Op::eq, {half, b_.literal(0, type)}), {shape_.back()}),
                        shape_);
  }

  [[nodiscard]] bool is_half(Value value, int which) const {
    return is_half_of_row(b_.graph(), value, which) && b_[value].operands[0] == rotation_.source;
  }
  [[nodiscard]] bool reads_half(Value value) const {
    return is_half(value, 0) || is_half(value, 1) ||
           (category(b_[value].op) == Category::scalar &&
            std::ranges::any_of(b_[value].operands, [&](Value v) { return reads_half(v); }));
  }
  [[nodiscard]] bool is_row_statistic(Value value) const {
    return b_.shape(value) == shape_ && is_statistic(b_.graph(), value);
  }
  bool follows_norm(Value value) {
    if (value == rotation_.concat || is_row_statistic(value)) return true;
    const auto [entry, is_new] = follows_norm_.try_emplace(value);
    if (is_new && keeps_place(b_[value]))
      entry->second =
          std::ranges::any_of(b_[value].operands, [&](Value v) { return follows_norm(v); });
    return entry->second;
  }

  Builder& b_;
  Rotation rotation_;
  Shape shape_, halves_;  ///< The second has the last axis as [rotated runs, 2, half of a run].
  std::map<std::pair<Value, bool>, Value> known_;
  std::map<Value, bool> follows_norm_;
};

std::vector<Rotation> large_rotations(const Graph& graph) {
  std::vector<Rotation> rotations = find_rotations(graph);
  std::erase_if(rotations, [&](const Rotation& rotation) {
    const std::span<const Expr> shape = graph[rotation.source].type.shape;
    const int heads = head_axis(graph, rotation);
    // Either of these axes may count the tokens.
    return element_count(shape.first(heads)).range().max <= kFewRows || shape[heads - 1] == 1 ||
           shape[heads] == 1;
  });
  return rotations;
}

/// A norm as a graph of its own. Its length is a literal, which is not folded into a tensor.
Graph spelled_out(const Graph& graph, Value norm) {
  const Graph alone = extract(graph, {norm}, [&](Value v) { return v != norm; }).graph;
  const auto length = static_cast<double>(graph[norm].type.shape.back().value());
  return rewrite(decompose(alone), [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::cast || b[node.operands[0]].op != Op::size) return std::nullopt;
    return b.literal(length, node.type);
  });
}

Graph join_norms(const Graph& graph) {
  const std::vector<Values> users = users_of(graph);
  std::set<Value> norms;
  std::map<Value, std::pair<Rotation, Value>> by_end;
  for (const Rotation& rotation : large_rotations(graph)) {
    if (const std::optional<Value> norm = norm_before(graph, rotation)) {
      norms.insert(*norm);
      by_end.emplace(end_of_work(graph, users, rotation.concat, false), std::pair(rotation, *norm));
    }
  }
  return rewrite(graph, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    const Value old = b.current();
    if (norms.contains(old) && category(node.op) == Category::composite) {
      return inline_graph(b, spelled_out(graph, old), node.operands);
    }
    if (!by_end.contains(old)) return std::nullopt;
    const auto& [rotation, norm] = by_end.at(old);
    const Value end = b.clone(node, node.operands);
    const Value concat = rotation.concat == old ? end : b.mapped(rotation.concat);
    Restater restater(b, {b.mapped(rotation.source), concat}, graph[norm].type.shape);
    return b.reshape(restater.restated(end), node.type.shape);
  });
}

}  // namespace

Graph fuse_rotations(const Graph& graph, const PassContext& /*context*/) {
  if (large_rotations(graph).empty()) return graph;
  const Graph whole = concatenate_before_norms(graph);
  return join_norms(join_rotations(whole, large_rotations(whole)));
}

}  // namespace cupola
