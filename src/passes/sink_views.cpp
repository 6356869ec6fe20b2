#include <algorithm>
#include <set>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "ir/tangle.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

bool is_bijective(const Node& node) { return node.op == Op::permute || node.op == Op::reshape; }

bool are_last(const Ints& axes, int rank) {
  return axes.empty() || axes[0] == rank - std::ssize(axes);
}

/// The axes of `value` from the slowest to the fastest, if it only regroups and reorders a tensor.
std::optional<Ints> memory_order(const Graph& graph, Value value) {
  const Value source = look_through(graph, value, is_bijective);
  const auto view = strided_view(graph, value, [&](Value v) { return v == source; });
  if (!view) return std::nullopt;
  const Shape& shape = graph[value].type.shape;
  Ints order = identity_order(graph[value].type.rank());
  const auto spread =
      std::ranges::stable_partition(order, [&](int64_t i) { return shape[i] == 1; });
  Expr stride = 1;
  for (auto end = spread.end(); end != spread.begin(); stride = stride * shape[*--end]) {
    const auto next =
        std::find_if(spread.begin(), end, [&](int64_t i) { return view->strides[i] == stride; });
    if (next == end) return std::nullopt;
    std::iter_swap(next, end - 1);
  }
  return order;
}

class Sinker {
 public:
  explicit Sinker(Builder& builder) : b_(builder) {}

  /// Builds `node`, below as many of its operands' views as it can go.
  Value build(const Node& node) {
    if (category(node.op) == Category::composite) {
      if (const auto turned = along_memory(node)) return *turned;
    }
    const Node* view = leading_view(node);
    if (view && view->op == Op::permute) {
      if (const auto sunk = below_permute(node, view->ints("order"))) return *sunk;
    } else if (view && category(node.op) == Category::scalar) {
      Node inner = node;
      const Shape& shape = b_.shape(view->operands[0]);
      for (Value& operand : inner.operands) operand = simplest_reshape(b_, operand, shape);
      inner.type.shape = shape;
      return simplest_reshape(b_, build(inner), node.type.shape);
    }
    return category(node.op) == Category::view ? simplest_view(b_, node)
                                               : b_.clone(node, node.operands);
  }

 private:
  bool is_computed(Value value) {
    // In step with the new graph: whether a value is the work of a kernel in each call.
    for (auto next = static_cast<Value>(varies_.size()); next <= value; ++next) {
      const Node& node = b_[next];
      varies_.push_back(node.op == Op::input ||
                        std::ranges::any_of(node.operands, [&](Value v) { return varies_[v]; }));
    }
    return varies_[value] && b_[value].op != Op::input && b_[value].op != Op::broadcast;
  }

  [[nodiscard]] bool follows_from(Value value, Value earlier) const {
    std::set<Value> following{earlier};
    const auto follows = [&](Value operand) { return following.contains(operand); };
    for (Value next = earlier + 1; next <= value; ++next) {
      if (std::ranges::any_of(b_[next].operands, follows)) following.insert(next);
    }
    return value > earlier && follows(value);
  }

  /// The view on the operand computed last, whose layout the node should adopt, if it has one.
  const Node* leading_view(const Node& node) {
    Value latest = -1;
    const Node* view = nullptr;
    for (Value operand : node.operands) {
      const Value source = look_through(b_.graph(), operand, is_bijective);
      if (source <= latest || !is_computed(source)) continue;
      latest = source;
      // Views that pile up will never cancel, and each later op would have to pass them all.
      const bool stays = source == operand || tangle_under(b_.graph(), operand) > kMostTangle;
      view = stays ? nullptr : &b_[operand];
    }
    // What applies a statistic of rows keeps their shape, and can then share the reduction's
    // kernel.
    const auto is_later_statistic = [&](Value operand) {
      const Node& spread = b_[operand];
      return spread.op == Op::broadcast && follows_from(spread.operands[0], latest);
    };
    const bool only_regroups = view && view->op == Op::reshape && view->operands[0] == latest;
    return only_regroups && std::ranges::any_of(node.operands, is_later_statistic) ? nullptr : view;
  }

  /// A norm with its axes in the order that its operand has in memory, if only so are its rows
  /// contiguous. That is so of a group norm of a channels-first input.
  std::optional<Value> along_memory(const Node& norm) {
    const Value x = norm.operands[0];
    const std::optional<Ints> order = memory_order(b_.graph(), x);
    Ints axes = norm.ints("axes");
    if (!order || are_last(axes, norm.type.rank())) return std::nullopt;
    const Ints inverse = inverse_order(*order);
    for (int64_t& axis : axes) axis = inverse[axis];
    std::ranges::sort(axes);
    if (!are_last(axes, norm.type.rank())) return std::nullopt;
    Attributes attributes = norm.attributes;
    attributes["axes"] = to_shape(axes);
    return b_.permute(b_.add(norm.op, {simplest_permute(b_, x, *order)}, attributes), inverse);
  }

  std::optional<Value> below_permute(const Node& node, const Ints& order) {
    const Ints inverse = inverse_order(order);
    const auto unpermute = [&](const Shape& sizes) {
      Shape result;
      for (int64_t axis : inverse) result.push_back(sizes[axis]);
      return result;
    };
    Node inner = node;
    if (node.op == Op::reduce || category(node.op) == Category::composite) {
      Ints axes = node.ints("axes");
      for (int64_t& axis : axes) axis = order[axis];
      std::ranges::sort(axes);
      // A norm writes as much as it reads, so it moves only to get contiguous rows.
      if (node.op != Op::reduce && !are_last(axes, node.type.rank())) return std::nullopt;
      inner.attributes["axes"] = to_shape(axes);
    } else if (node.op == Op::concat) {
      inner.attributes["axis"] = order[node.integer("axis")];
    } else if (node.op == Op::slice || node.op == Op::pad) {
      for (auto& [name, sizes] : inner.attributes) sizes = unpermute(std::get<Shape>(sizes));
    } else if (category(node.op) != Category::scalar) {
      return std::nullopt;
    }
    inner.type.shape = unpermute(node.type.shape);
    for (Value& operand : inner.operands) operand = simplest_permute(b_, operand, inverse);
    return simplest_permute(b_, build(inner), order);
  }

  Builder& b_;
  std::vector<bool> varies_;
};

}  // namespace

Graph sink_views(const Graph& graph, const PassContext& /*context*/) {
  std::optional<Sinker> sinker;
  return rewrite(graph, [&](Rewriter& b, const Node& node) {
    if (!sinker) sinker.emplace(b);
    return sinker->build(node);
  });
}

}  // namespace cupola
