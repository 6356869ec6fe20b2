#include "engine/evaluate.h"

#include "base/cache.h"
#include "base/parallel.h"
#include "engine/places.h"
#include "ir/rewrite.h"
#include "runtime/executor.h"

namespace cupola {
namespace {

/// The bytes of results that a large graph has in memory at once, unless a single one is larger.
constexpr int64_t kBytesAtOnce = 256 << 20;

std::vector<HostTensor> evaluate_at_once(const Graph& graph, const HostTensors& weights,
                                         const std::set<std::string>& shared) {
  const auto is_weight = [&](Value value) { return graph[value].op == Op::weight; };
  // As inputs, the weights are read where they lie.
  std::vector<void*> arguments;
  Graph function = graph;
  function.assumptions.clear();
  std::erase_if(function.outputs, is_weight);
  function = rewrite(function, [&](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::weight) return std::nullopt;
    arguments.push_back(const_cast<char*>(weights.at(node.text("name")).bytes.view.data()));
    return b.input(node.type);
  });

  const PlanOptions options = options_for("cpu");
  Device& host = *options.device;
  std::vector<HostTensor> results;
  std::vector<std::pair<Memory, std::string_view>> copies;  // Far quicker than a step would be.
  for (Value output : graph.outputs) {
    const Node& node = graph[output];
    if (is_weight(output) && shared.contains(node.text("name"))) {
      results.push_back(weights.at(node.text("name")));
      continue;
    }
    const int64_t bytes = node.type.bytes().value();
    const Memory memory = host.allocate(bytes);
    if (is_weight(output)) {
      copies.emplace_back(memory, weights.at(node.text("name")).bytes.view);
    } else {
      arguments.push_back(memory.get());
    }
    results.push_back(
        {node.type,
         {{reinterpret_cast<const char*>(memory.get()), static_cast<size_t>(bytes)}, memory}});
  }
  parallel_for(std::ssize(copies), [&](int64_t i) {
    const auto& [to, from] = copies[i];
    host.copy(to.get(), from.data(), std::ssize(from));
  });

  auto [plan, binaries] = make_plan(function, {}, options);
  Executor executor(
      std::make_shared<Executable>(std::move(plan), std::move(binaries), host, nullptr), nullptr,
      [&](int64_t bytes) { return host.allocate(bytes); });
  executor.run({}, arguments);
  for (const Node& node : graph.nodes) {
    if (node.op == Op::weight) weights.at(node.text("name")).bytes.evict();
  }
  return results;
}

}  // namespace

std::vector<HostTensor> evaluate_constants(const Graph& graph, const HostTensors& weights,
                                           const std::set<std::string>& shared) {
  int64_t read = 0;
  for (const Node& node : graph.nodes)
    read += node.op == Op::weight ? node.type.bytes().value() : 0;
  if (!are_too_large_for_memory(read)) return evaluate_at_once(graph, weights, shared);

  std::vector<HostTensor> results;
  for (auto next = graph.outputs.begin(); next != graph.outputs.end();) {
    Graph part{.nodes = graph.nodes, .inputs = {}, .outputs = {}, .assumptions = {}};
    for (int64_t bytes = 0; next != graph.outputs.end() && bytes < kBytesAtOnce; ++next) {
      part.outputs.push_back(*next);
      bytes += graph[*next].type.bytes().value();
    }
    std::vector<HostTensor> some = evaluate_at_once(without_dead_code(part), weights, shared);
    parallel_for(std::ssize(some), [&](int64_t i) { some[i].bytes = spill(some[i].bytes); });
    results.insert(results.end(), some.begin(), some.end());
  }
  return results;
}

bool holds(const Graph& condition, const HostTensors& weights) {
  return evaluate_constants(condition, weights).at(0).bytes.view.at(0) != 0;
}

}  // namespace cupola
