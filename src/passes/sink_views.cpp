#include <algorithm>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

bool is_bijective(const Node& node) { return node.op == Op::permute || node.op == Op::reshape; }

class Sinker {
 public:
  explicit Sinker(Builder& builder) : b_(builder) {}

  /// Builds `node`, below as many of its operands' views as it can go.
  Value build(const Node& node) {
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

  /// The view on the operand computed last, whose layout the node should adopt, if it has one.
  const Node* leading_view(const Node& node) {
    Value latest = -1;
    const Node* view = nullptr;
    for (Value operand : node.operands) {
      const Value source = look_through(b_.graph(), operand, is_bijective);
      if (source <= latest || !is_computed(source)) continue;
      latest = source;
      view = source == operand ? nullptr : &b_[operand];
    }
    return view;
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
      const bool contiguous = axes.empty() || axes[0] == std::ssize(order) - std::ssize(axes);
      if (node.op != Op::reduce && !contiguous) return std::nullopt;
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
