// A layer on eight bits ends in a scale, a bias, perhaps a norm, a residual and a ReLU, and the
// scale that quantises its result, with roundings to 16 bits between. All that is one multiply-add
// for each term, and where the sums are few instructions each, it is most of the layer's work.

#include <algorithm>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/guards.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A sum of scaled terms and a shift, in float32. The scales and the shift are compact constants.
struct Affine {
  struct Term {
    Value value;
    std::optional<Value> scale = {};
  };

  std::vector<Term> terms;
  std::optional<Value> shift = {};
  bool has_layer = true;      ///< Otherwise it only dequantises a tensor.
  bool is_rectified = false;  ///< A ReLU follows.
  bool was_rounded = false;   ///< The model holds it in 16 bits on the way.
};

/// Of two compact constants.
Value combined(Builder& b, Op op, Value x, Value y) {
  if (b[x].op == Op::literal && b[y].op == Op::literal) {
    const double first = b[x].real("value"), second = b[y].real("value");
    return b.literal(op == Op::mul   ? first * second
                     : op == Op::div ? first / second
                                     : first + second,
                     b.type(x));
  }
  const Shape& shape = b.type(x).elements() == 1 ? b.shape(y) : b.shape(x);
  return b.add(op, {b.broadcast(x, shape), b.broadcast(y, shape)});
}

Value with(Builder& b, Op op, Value x, std::optional<Value> constant) {
  if (!constant) return x;
  return b.add(op,
               {x, b[*constant].op == Op::literal ? b.literal(b[*constant].real("value"), b.type(x))
                                                  : b.broadcast(*constant, b.shape(x))});
}

Value computed(Builder& b, const Affine& affine) {
  std::optional<Value> sum;
  for (const auto& [value, scale] : affine.terms) {
    const Value term = with(b, Op::mul, b.cast(value, DType::f32), scale);
    sum = sum ? b.add(Op::add, {*sum, term}) : with(b, Op::add, term, affine.shift);
  }
  return affine.is_rectified ? b.add(Op::max, {*sum, b.literal(0, b.type(*sum))}) : *sum;
}

/// For each value, the last layer or reduction that it depends on, or the last input, or -1.
Values last_heads_of(const Graph& graph) {
  const std::vector<bool> constants = constants_of(graph);
  Values heads(graph.size(), -1);
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    const Category kind = category(node.op);
    const bool is_source = node.op == Op::input || kind == Category::anchor ||
                           kind == Category::reduction || kind == Category::composite;
    if (is_source && !constants[value]) heads[value] = value;
    for (Value operand : node.operands) heads[value] = std::max(heads[value], heads[operand]);
  }
  return heads;
}

class Folder {
 public:
  Folder(const Graph& graph, const PassContext& context)
      : graph_(graph),
        context_(context),
        users_(users_of(graph)),
        constants_(constants_of(graph)),
        last_heads_(last_heads_of(graph)) {}

  std::optional<Value> operator()(Rewriter& b, const Node& node) {
    const Value old = b.current();
    if (constants_[old] || node.operands.empty()) return std::nullopt;
    if (node.op == Op::quantize) return quantized(b, node, graph_[old].operands[0]);
    const DType dtype = node.type.dtype;
    if (compute_type(dtype) != DType::f32 || is_narrow(dtype)) return std::nullopt;

    std::optional<Affine> affine = follow(b, node, graph_[old].operands);
    if (!affine) return std::nullopt;
    affine->was_rounded |= is_half(dtype);
    affines_.emplace(old, *affine);
    // What the model widens again may have to be stored, and is then best left in 16 bits.
    if (!affine->has_layer || (affine->was_rounded && !is_half(dtype))) return std::nullopt;
    return b.cast(computed(b, *affine), dtype);
  }

 private:
  /// What an old value comes to, if its one reader may take that apart.
  [[nodiscard]] std::optional<Affine> affine_of(Value old) const {
    const auto found = affines_.find(old);
    if (found == affines_.end() || (found->second.has_layer && users_[old].size() > 1))
      return std::nullopt;
    return found->second;
  }

  std::optional<Value> constant_of(Rewriter& b, Value old) const {
    if (!constants_[look_through_views(graph_, old)] && graph_[old].op != Op::literal)
      return std::nullopt;
    if (graph_[old].op != Op::literal && !varies_by_channel_only(graph_, old)) return std::nullopt;
    return widened(b, compact(b, b.mapped(old)));
  }

  std::optional<Value> quantized(Rewriter& b, const Node& node, Value old) const {
    std::optional<Affine> affine = affine_of(old);
    if (!affine || !affine->has_layer) return std::nullopt;
    if (node.type.dtype == DType::u8) affine->is_rectified = false;
    return b.clone(node, {computed(b, *affine)});
  }

  std::optional<Affine> follow(Rewriter& b, const Node& node, const Values& old) const {
    if (multiplies_narrow(b.graph(), node)) return Affine{{{b.clone(node, node.operands)}}};
    if (node.op == Op::cast) {
      if (widens(b.graph(), node)) return Affine{.terms = {{node.operands[0]}}, .has_layer = false};
      if (b.dtype(node.operands[0]) != DType::i32) return affine_of(old[0]);
      if (!multiplies_narrow(b.graph(), b[node.operands[0]])) return std::nullopt;
      return Affine{{{b.cast(node.operands[0], DType::f32)}}};
    }
    if (category(node.op) != Category::scalar || old.size() > 2) return std::nullopt;

    const bool commutes = node.op == Op::add || node.op == Op::mul;
    const bool swaps = commutes && last_heads_[old[1]] > last_heads_[old[0]];
    const Value other = swaps ? old[0] : old.back();
    const std::optional<Affine> affine = affine_of(swaps ? old[1] : old[0]);
    if (!affine) return std::nullopt;
    const std::optional<Value> constant = old.size() == 2 ? constant_of(b, other) : std::nullopt;
    if (constant && node.op == Op::mul) return scaled(b, *affine, *constant);
    if (!affine->has_layer) return std::nullopt;
    if (constant && node.op == Op::div) {
      return scaled(b, *affine, combined(b, Op::div, b.literal(1, b.type(*constant)), *constant));
    }
    if (constant && node.op == Op::add) return shifted(b, *affine, *constant);
    if (constant && node.op == Op::sub) {
      return shifted(b, *affine, combined(b, Op::mul, *constant, b.literal(-1, b.type(*constant))));
    }
    if (node.op == Op::max && graph_[other].is_literal(0)) {
      Affine rectified = *affine;
      rectified.is_rectified = true;
      return rectified;
    }
    if (node.op == Op::add) return summed(b, *affine, other);

    // The rest stays as it is, but is not rounded.
    const Value x = computed(b, *affine);
    if (node.op == Op::gelu) return as_term(*affine, b.add(Op::gelu, {x}));
    if (constant && (node.op == Op::max || node.op == Op::min))
      return as_term(*affine, with(b, node.op, x, constant));
    if (!affine->was_rounded && (node.op == Op::mul || node.op == Op::sub))
      return as_term(*affine, b.clone(node, node.operands));  // A row's scale, or its zero point.
    return std::nullopt;
  }

  static Affine as_term(const Affine& before, Value value) {
    return {.terms = {{value}}, .was_rounded = before.was_rounded};
  }

  static Affine unrectified(Builder& b, const Affine& affine) {
    return affine.is_rectified ? as_term(affine, computed(b, affine)) : affine;
  }

  static Affine shifted(Builder& b, const Affine& before, Value shift) {
    Affine affine = unrectified(b, before);
    affine.shift = affine.shift ? combined(b, Op::add, *affine.shift, shift) : shift;
    return affine;
  }

  Affine scaled(Rewriter& b, Affine affine, Value factor) const {
    const auto is_positive = [&] {
      if (b[factor].op == Op::literal) return b[factor].real("value") > 0;
      return assume(b, context_, b.add(Op::lt, {b.literal(0, b.type(factor)), factor}));
    };
    if (affine.is_rectified && !is_positive()) affine = unrectified(b, affine);
    for (auto& [value, scale] : affine.terms)
      scale = scale ? combined(b, Op::mul, *scale, factor) : factor;
    if (affine.shift) affine.shift = combined(b, Op::mul, *affine.shift, factor);
    return affine;
  }

  /// With an old value that is computed no later.
  Affine summed(Rewriter& b, const Affine& before, Value old) const {
    Affine affine = unrectified(b, before);
    std::optional<Affine> other = affine_of(old);
    if (!other || other->is_rectified) {
      // To scale it alone could make the kernel that it comes from store it again.
      const Value residual = widened(b, b.mapped(old));
      return as_term(affine, b.add(Op::add, {computed(b, affine), residual}));
    }
    if (other->shift) affine = shifted(b, affine, *std::exchange(other->shift, std::nullopt));
    // Another layer's result may pass through memory, so it keeps its 16 bits.
    const DType dtype = graph_[old].type.dtype;
    if (other->has_layer && is_half(dtype)) other->terms = {{b.cast(computed(b, *other), dtype)}};
    affine.terms.insert(affine.terms.end(), other->terms.begin(), other->terms.end());
    return affine;
  }

  const Graph& graph_;
  const PassContext& context_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
  const Values last_heads_;
  std::map<Value, Affine> affines_;  ///< By the old graph's values.
};

}  // namespace

Graph fold_result_scales(const Graph& graph, const PassContext& context) {
  return rewrite(graph, Folder(graph, context));
}

}  // namespace cupola
