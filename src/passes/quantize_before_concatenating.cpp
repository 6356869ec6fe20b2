#include <algorithm>
#include <set>

#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace cupola {
namespace {

/// Each part gets a copy of the steps, and a layer reads only a few parts where they lie.
constexpr size_t kMostParts = 4;

/// The scalar ops with constants from a concatenation to a `quantize`. Values of the old graph.
struct Path {
  Value whole;
  std::set<Value> steps;
};

class Hoister {
 public:
  explicit Hoister(const Graph& graph)
      : graph_(graph), users_(users_of(graph)), constants_(constants_of(graph)) {}

  std::optional<Value> operator()(Rewriter& b, const Node& node) const {
    if (node.op != Op::quantize || constants_[b.current()]) return std::nullopt;
    const std::optional<Path> path = path_to(b.current());
    if (!path) return std::nullopt;
    Values parts;
    Expr start = 0;
    for (Value part : graph_[path->whole].operands) {
      parts.push_back(quantized(b, *path, b.mapped(part), start));
      start = start + graph_[part].type.shape.back();
    }
    return b.concat(parts, node.type.rank() - 1);
  }

 private:
  [[nodiscard]] bool is_constant(Value value) const {
    return graph_[value].op == Op::literal || constants_[look_through_views(graph_, value)];
  }

  /// None unless nothing else reads the floats, and each part's own kernel could store the bytes.
  [[nodiscard]] std::optional<Path> path_to(Value result) const {
    std::set<Value> steps, sources;
    for (Values open{result}; !open.empty();) {
      const Value value = open.back();
      open.pop_back();
      if (is_constant(value)) continue;
      if (category(graph_[value].op) != Category::scalar) {
        sources.insert(value);
      } else if (steps.insert(value).second) {
        std::ranges::copy(graph_[value].operands, std::back_inserter(open));
      }
    }
    if (sources.size() != 1) return std::nullopt;
    const Value whole = *sources.begin();
    const Node& concat = graph_[whole];
    const auto stays_on_path = [&](Value value) {
      return value == result ||
             std::ranges::all_of(users_[value], [&](Value user) { return steps.contains(user); });
    };
    const auto is_own = [&](Value part) {
      const Value source = look_through_reshapes(graph_, part);
      const Category kind = category(graph_[source].op);
      return (kind == Category::scalar || kind == Category::anchor) && !constants_[source] &&
             users_[part].size() == 1 && users_[source].size() == 1;
    };
    const bool gains =
        concat.op == Op::concat && concat.integer("axis") == concat.type.rank() - 1 &&
        concat.operands.size() <= kMostParts && stays_on_path(whole) &&
        std::ranges::all_of(steps, stays_on_path) && std::ranges::all_of(concat.operands, is_own);
    return gains ? std::optional(Path{whole, steps}) : std::nullopt;
  }

  /// The steps on the columns from `start` on, in the shape in which `part` is computed.
  Value quantized(Rewriter& b, const Path& path, Value part, Expr start) const {
    const Value source = look_through_reshapes(b.graph(), part);
    const Shape columns = b.shape(part), own = b.shape(source);
    const auto cut = [&](Value constant) {
      const int axis = graph_[constant].type.rank() - 1;
      Value few = without_repeats(b, b.mapped(constant));
      if (b.shape(few).back() != 1) few = b.slice(few, axis, start, columns.back());
      return simplest_reshape(b, b.broadcast(few, columns), own);
    };
    std::map<Value, Value> made{{path.whole, source}};
    for (Value step : path.steps) {
      Node node = graph_[step];
      node.type.shape = own;
      for (Value& operand : node.operands)
        operand = made.contains(operand) ? made[operand] : cut(operand);
      made[step] = b.clone(node, node.operands);
    }
    return b.reshape(made[*path.steps.rbegin()], columns);
  }

  const Graph& graph_;
  const std::vector<Values> users_;
  const std::vector<bool> constants_;
};

}  // namespace

Graph quantize_before_concatenating(const Graph& graph, const PassContext& /*context*/) {
  return rewrite(graph, Hoister(graph));
}

}  // namespace cupola
