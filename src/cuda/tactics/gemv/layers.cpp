#include "cuda/tactics/gemv/layers.h"

#include <algorithm>

#include "cuda/hardware.h"
#include "cuda/tactics/common/cache_writes.h"
#include "cuda/tactics/gemv/head_norm.h"

namespace cupola::cuda::gemv {
namespace {

/// With less, other kernels are as fast, and trying this one would only lengthen a build.
constexpr int64_t kLeastDepth = 256, kLeastElements = 128 << 10;
/// These bound a kernel's code.
constexpr size_t kMostMembers = 4;
constexpr int kMostNodes = 256;

/// For each value, whether it is one of `sources` or follows from one.
std::vector<bool> followers_of(const Graph& graph, const Values& sources) {
  std::vector<bool> follows(graph.size());
  for (Value source : sources) follows[source] = true;
  for (Value value = 0; value < graph.size(); ++value) {
    if (std::ranges::any_of(graph[value].operands, [&](Value v) { return follows[v]; })) {
      follows[value] = true;
    }
  }
  return follows;
}

bool has_few_rows(const Type& type, const Problem& problem) {
  if (type.rank() == 0 || !type.shape.back().is_constant()) return false;
  const int64_t depth = type.shape.back().value(), all = type.elements().evaluate(problem.usual);
  return depth >= kLeastDepth && 0 < all && all <= kMostRows * depth;
}

/// A run, with its outputs sorted by what they have to do with its products.
struct Outline {
  Values products;
  Values before = {}, after = {};
  /// Whether it has made positions, which only a scatter in a longer run could use.
  bool has_positions = false;
};

/// A run with no product yet must start with a norm.
std::optional<Outline> outline_of(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  if (!hardware_of(problem.target).has.cp_async || graph.size() > kMostNodes) return std::nullopt;
  Outline outline;
  Values reductions;
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (node.op == Op::matmul) {
      outline.products.push_back(value);
      if (node.operands[0] != graph[outline.products[0]].operands[0] || !is_half(node.type.dtype) ||
          !has_few_rows(graph[node.operands[0]].type, problem)) {
        return std::nullopt;
      }
    } else if (node.op == Op::reduce) {
      if (squared_heads(graph, value)) continue;
      reductions.push_back(value);
      if (!has_few_rows(graph[node.operands[0]].type, problem)) return std::nullopt;
    } else if (category(node.op) == Category::anchor && !is_cache_write(graph, value)) {
      return std::nullopt;
    }
  }
  if (outline.products.empty()) {
    const bool is_norm = !reductions.empty() && problem.region.anchors().empty();
    return is_norm ? std::optional(outline) : std::nullopt;
  }

  const Value input = graph[outline.products[0]].operands[0];
  const auto leads_to_input = [&](Value value) -> bool {
    return followers_of(graph, {value})[input];
  };
  if (!std::ranges::all_of(reductions, leads_to_input)) return std::nullopt;
  const std::vector<bool> follows = followers_of(graph, outline.products);
  for (Value output : graph.outputs) {
    if (!follows[output] && graph[output].op == Op::scatter) return std::nullopt;
    if (follows[output]) {
      outline.after.push_back(output);
    } else if (leads_to_input(output)) {
      outline.before.push_back(output);
    } else if (graph[output].type.dtype == DType::i64) {
      outline.has_positions = true;
    } else {
      return std::nullopt;
    }
  }
  return outline;
}

/// Whether a run ends in the middle of what belongs together: before another reader of its norm or
/// of some positions, or between the two terms of a rotation. Timing such runs would only lengthen
/// a build.
bool stops_short(const Graph& graph, const Outline& outline) {
  const Value input = look_through_reshapes(graph, graph[outline.products[0]].operands[0]);
  const std::vector<Values> users = users_of(graph);
  const auto is_stored_twice = [&](Value product) {
    return std::ranges::count(users[product], kResult) > 0 && users[product].size() > 1;
  };
  return outline.has_positions || std::ranges::count(outline.before, input) > 0 ||
         (outline.products.size() > 1 && std::ranges::any_of(outline.products, is_stored_twice));
}

}  // namespace

int64_t Layers::lines() const {
  int64_t lines = 0;
  for (const Member& member : members) lines += member.lines();
  return lines;
}

int64_t Layers::head() const { return std::ranges::max_element(members, {}, &Member::head)->head; }

std::optional<Layers> find_layers(const Problem& problem, Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  const std::optional<Outline> outline = outline_of(problem);
  if (!outline || outline->products.empty() || stops_short(graph, *outline)) return std::nullopt;

  const Value input = graph[outline->products[0]].operands[0];
  const Shape& shape = graph[input].type.shape;
  Layers layers{.input = input,
                .rows = element_count(std::span(shape).first(shape.size() - 1)),
                .depth = shape.back().value(),
                .matrices = {},
                .members = {},
                .stored_before = outline->before};
  int64_t all_lines = 0;
  for (Value product : outline->products) {
    const std::optional<Matrix> matrix = find_matrix(problem, emitter, graph[product].operands[1]);
    if (!matrix) return std::nullopt;
    layers.matrices.emplace(product, *matrix);
    if (matrix->format != layers.format()) return std::nullopt;
    all_lines += graph[product].type.shape.back().value();
  }
  if (all_lines * layers.depth < kLeastElements) return std::nullopt;

  layers.members = find_members(problem, emitter, outline->products, outline->after, layers.rows);
  const bool reads_twice = layers.lines() > all_lines;
  const auto has_other_heads = [&](const Member& each) {
    return each.head > 0 && each.head != layers.head();
  };
  if (std::ranges::any_of(layers.members, has_other_heads)) return std::nullopt;
  if (layers.members.empty() || layers.members.size() > kMostMembers || reads_twice) {
    return std::nullopt;
  }
  return layers;
}

bool may_grow_into_layers(const Problem& problem) { return outline_of(problem).has_value(); }

}  // namespace cupola::cuda::gemv
