#include "passes/edits.h"

#include <algorithm>
#include <set>

#include "ir/analysis.h"
#include "ir/edit.h"

namespace cupola {
namespace {

/// A kernel has the edit's code once for each of a thread's scores.
constexpr int kMostNodes = 128;
/// A smaller bias stays in the cache, and is cheaper to read than to compute.
constexpr int64_t kLargeBias = int64_t{1} << 22;

/// The passes for eight bits could not see into an edit.
bool keeps_place(const Node& node) {
  const bool is_of_bytes = node.op == Op::unpack || node.op == Op::quantize;
  return node.op == Op::reshape || (category(node.op) == Category::scalar && !is_of_bytes);
}

/// Whether an op costs no more than reading its result would.
bool is_cheap(const Node& node) {
  switch (node.op) {
    case Op::add:
    case Op::sub:
    case Op::mul:
    case Op::neg:
    case Op::abs:
    case Op::min:
    case Op::max:
    case Op::cast:
    case Op::where: return true;
    case Op::div:
    case Op::rem: return !is_float(node.type.dtype);
    default:
      return info(node.op).typing == Typing::predicate || info(node.op).typing == Typing::integral;
  }
}

}  // namespace

Edits::Edits(const Graph& graph, Value products, Shape scores)
    : graph_(graph), products_(products), scores_(std::move(scores)) {
  for (Value value = 0; value < graph.size(); ++value) kinds_.push_back(kind_of(value));
}

Edits::Kind Edits::kind_of(Value value) const {
  const Node& node = graph_[value];
  const auto are = [&](Kind kind) { return [&, kind](Value v) { return kinds_[v] == kind; }; };
  if (value == products_ ||
      (keeps_place(node) && std::ranges::any_of(node.operands, are(Kind::scores))))
    return Kind::scores;
  if (node.op == Op::input || node.op == Op::weight) return Kind::term;
  if (node.op == Op::gather) {
    // The tuner could not draw indices that lie in the table, if they came from a term.
    const auto indices = std::span(node.operands).subspan(1);
    return is_wide(value) && std::ranges::all_of(indices, are(Kind::positional)) ? Kind::computed
                                                                                 : Kind::term;
  }
  const bool is_free = category(node.op) == Category::leaf || category(node.op) == Category::view;
  if (!is_free && !is_cheap(node)) return Kind::term;
  if (std::ranges::all_of(node.operands, are(Kind::positional))) return Kind::positional;
  return is_free || is_wide(value) ? Kind::computed : Kind::term;
}

bool Edits::is_wide(Value value) const {
  return scores_[2] != 1 && scores_[3] != 1 &&
         is_multiple(graph_[value].type.elements(), scores_[2] * scores_[3]);
}

std::optional<Edits::Edit> Edits::up_to(Value end) const {
  const auto [work, leaves] =
      extract(graph_, {end}, [&](Value v) { return v == products_ || kinds_[v] == Kind::term; });
  // The attention must not pass for a constant, whatever its operands are.
  const bool hides_sizes = element_count(scores_).is_constant() && !symbols_of(work).empty();
  if (work.size() > kMostNodes || hides_sizes) return std::nullopt;

  Edit edit;
  Builder b(edit.graph);
  const Type& type = graph_[products_].type;
  const Value scores = b.reshape(b.input({type.dtype, scores_}), type.shape);
  Values inputs;
  for (Value leaf : leaves) {
    inputs.push_back(leaf == products_ ? scores : b.input(graph_[leaf].type));
    if (leaf != products_) edit.terms.push_back(leaf);
  }
  edit.graph.outputs = {b.reshape(inline_graph(b, work, inputs), scores_)};
  return edit;
}

bool Edits::is_better_computed(Value bias) const {
  const Expr stored = graph_[look_through_views(graph_, bias)].type.elements();
  // One that all heads share is small beside their work.
  if (stored.range().max < kLargeBias || stored == scores_[2] * scores_[3] || !is_wide(bias) ||
      !is_wide(look_through_views(graph_, bias))) {
    return false;
  }
  const auto [work, leaves] =
      extract(graph_, {bias}, [&](Value v) { return kinds_[v] == Kind::term; });
  return std::ranges::count(work.nodes, Op::iota, &Node::op) > 0 &&
         std::ranges::none_of(leaves, [&](Value leaf) { return is_wide(leaf); });
}

std::optional<Value> products_under(const Graph& graph, const std::vector<Values>& users,
                                    Value end) {
  std::set<Value, std::greater<>> under{end};
  for (Value value : under) {  // Operands come earlier, so the loop reaches them too.
    if (std::ssize(under) > kMostNodes) return std::nullopt;
    if (keeps_place(graph[value]))
      under.insert(graph[value].operands.begin(), graph[value].operands.end());
  }
  const auto is_confined = [&](Value matmul) {
    std::set<Value> work{matmul};
    for (Value value : work) {
      if (value == end) return true;
      for (Value user : users[value]) {
        if (!under.contains(user) || !keeps_place(graph[user])) return false;
        work.insert(user);
      }
    }
    return false;
  };
  const auto found = std::ranges::find_if(under, [&](Value value) {
    return graph[value].op == Op::matmul &&
           graph[value].type.shape.back() == graph[end].type.shape.back() && is_confined(value);
  });
  return found == under.end() ? std::nullopt : std::optional(*found);
}

}  // namespace cupola
