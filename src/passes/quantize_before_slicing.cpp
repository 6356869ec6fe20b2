#include <algorithm>

#include "ir/analysis.h"
#include "passes/passes.h"
#include "passes/siblings.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// A slice, and the scalar ops with constants that quantise it. Values of the old graph.
struct Part {
  Value slice;
  Values steps = {};
};

/// The parts that a tensor is cut into, in order. They are runs of its source's last axis.
struct Division {
  Value source;
  int axis = 0;
  int first_axis = 0;  ///< Of those that the source's last axis is reshaped into.
  std::vector<Part> parts = {};
};

class Hoister {
 public:
  explicit Hoister(const Graph& graph)
      : graph_(graph), users_(users_of(graph)), constants_(constants_of(graph)) {}

  std::optional<Value> operator()(Rewriter& b, const Node& node) {
    if (const auto found = slices_.find(b.current()); found != slices_.end()) return found->second;
    const std::optional<Division> division = division_of(b.current());
    if (!division) return std::nullopt;
    const Value own = b.clone(node, node.operands);
    Value whole = division->source == b.current() ? own : b.mapped(division->source);
    for (size_t i = 0; i < division->parts[0].steps.size(); ++i) {
      const Node& step = graph_[division->parts[0].steps[i]];
      Values operands{whole};
      if (step.operands.size() == 2) {
        const std::optional<Value> constant = joined(b, *division, i);
        if (!constant) return own;
        operands.push_back(*constant);
      }
      whole = b.add(step.op, operands, {}, {.dtype = step.type.dtype});
    }
    whole = b.reshape(whole, node.type.shape);
    for (const auto& [slice, steps] : division->parts)
      slices_[steps.back()] = b.clone(graph_[slice], {whole});
    return own;
  }

 private:
  [[nodiscard]] std::optional<Part> part_of(Value slice) const {
    if (slice == kResult || graph_[slice].op != Op::slice) return std::nullopt;
    Part part{slice};
    for (Value last = slice; graph_[last].op != Op::quantize; last = part.steps.back()) {
      if (users_[last].size() != 1 || users_[last][0] == kResult) return std::nullopt;
      const Node& step = graph_[users_[last][0]];
      const auto is_constant = [&](Value operand) {
        return graph_[operand].op == Op::literal || constants_[look_through_views(graph_, operand)];
      };
      if (category(step.op) != Category::scalar || step.operands.size() > 2 ||
          step.operands[0] != last ||
          !std::ranges::all_of(std::span(step.operands).subspan(1), is_constant)) {
        return std::nullopt;
      }
      part.steps.push_back(users_[last][0]);
    }
    return part;
  }

  /// Whether two parts are quantised alike, but for their constants.
  [[nodiscard]] bool are_alike(const Part& first, const Part& second) const {
    const auto kind = [&](Value step) {
      return std::pair(graph_[step].op, graph_[step].type.dtype);
    };
    return std::ranges::equal(first.steps, second.steps, {}, kind, kind);
  }

  [[nodiscard]] std::optional<Division> division_of(Value value) const {
    const Shape& shape = graph_[value].type.shape;
    if (users_[value].size() < 2 || constants_[value]) return std::nullopt;
    Division division{value};
    while (graph_[division.source].op == Op::reshape) {
      division.source = graph_[division.source].operands[0];
      if (users_[division.source].size() > 1) return std::nullopt;
    }
    auto& [source, axis, first_axis, parts] = division;
    for (Value user : users_[value]) {
      const std::optional<Part> part = part_of(user);
      if (!part || (!parts.empty() && !are_alike(parts[0], *part))) return std::nullopt;
      parts.push_back(*part);
    }
    const Shape &cut = graph_[parts[0].slice].type.shape, &outer = graph_[source].type.shape;
    axis = first_axis = static_cast<int>(std::ranges::mismatch(shape, cut).in1 - shape.begin());
    const auto width = [&](int from) { return element_count(std::span(shape).subspan(from)); };
    if (axis == std::ssize(shape) || outer.empty() || !outer.back().is_constant())
      return std::nullopt;
    while (first_axis > 0 && width(first_axis) != outer.back()) --first_axis;
    return width(first_axis) == outer.back() && put_in_order(division, shape)
               ? std::optional(division)
               : std::nullopt;
  }

  /// False unless the parts make up the whole `shape`.
  bool put_in_order(Division& division, const Shape& shape) const {
    Shape start(shape.size());
    const int axis = division.axis;
    for (auto next = division.parts.begin(); next != division.parts.end(); ++next) {
      const auto found = std::find_if(next, division.parts.end(), [&](const Part& part) {
        const Node& slice = graph_[part.slice];
        Shape whole = slice.type.shape;
        whole[axis] = shape[axis];
        return whole == shape && slice.sizes("starts") == start &&
               slice.sizes("steps") == Shape(shape.size(), 1);
      });
      if (found == division.parts.end()) return false;
      std::iter_swap(next, found);
      start[axis] = start[axis] + graph_[next->slice].type.shape[axis];
    }
    return start[axis] == shape[axis];
  }

  /// The parts' constants of a step, as one in the source's shape.
  std::optional<Value> joined(Rewriter& b, const Division& division, size_t step) const {
    const auto constant_of = [&](const Part& part) { return graph_[part.steps[step]].operands[1]; };
    const Shape& shape = graph_[division.source].type.shape;
    const Node& first = graph_[constant_of(division.parts[0])];
    const auto is_same_literal = [&](const Part& part) {
      const Node& own = graph_[constant_of(part)];
      return own.op == Op::literal && own.attributes == first.attributes;
    };
    if (std::ranges::all_of(division.parts, is_same_literal))
      return b.add(Op::literal, {}, first.attributes, {first.type.dtype, shape});
    // A vector of 16 bits would round a literal.
    if (is_half(first.type.dtype)) return std::nullopt;

    Values runs;
    for (const Part& part : division.parts) {
      const Value few = without_repeats(b, copy_constant(b, graph_, constant_of(part)));
      Shape run = graph_[part.slice].type.shape;
      std::fill_n(run.begin(), division.first_axis, 1);
      if (!std::equal(run.begin(), run.begin() + division.first_axis, b.shape(few).begin())) {
        return std::nullopt;
      }
      runs.push_back(b.broadcast(few, run));
    }
    return b.broadcast(b.reshape(b.concat(runs, division.axis), {shape.back()}), shape);
  }

  const Graph& graph_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
  std::map<Value, Value> slices_;  ///< The new value of each part's last step.
};

}  // namespace

Graph quantize_before_slicing(const Graph& graph, const PassContext& /*context*/) {
  return rewrite(graph, Hoister(graph));
}

}  // namespace cupola
