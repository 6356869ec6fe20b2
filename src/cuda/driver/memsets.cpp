#include "cuda/driver/memsets.h"

#include <array>

namespace cupola::cuda {
namespace {

constexpr size_t kMostBytes = 4096;

Step clear_step() {
  return {.kind = "cuda.kernel",
          .parameters = {{"sizes", Json::array()},
                         {"grid", {1, 1, 1}},
                         {"threads", 128},
                         {"shared_bytes", 0},
                         {"cluster", 1}}};
}

/// The nodes that a driver query of edges gives for `node`.
template <class Query>
std::vector<CUgraphNode> neighbours(CUgraphNode node, Query query) {
  size_t count = 0;
  check(query(node, nullptr, nullptr, &count), "listing a node's edges");
  std::vector<CUgraphNode> nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  if (count > 0) check(query(node, nodes.data(), edges.data(), &count), "listing a node's edges");
  return nodes;
}

}  // namespace

ClearingTask::ClearingTask(Gpu& gpu, std::shared_ptr<const Task> call, std::string_view cubin)
    : call_(std::move(call)), clear_(gpu, clear_step(), cubin, {}) {}

void ClearingTask::replace_memsets(CUgraph graph) const {
  size_t count = 0;
  CUPOLA_CU(cuGraphGetNodes, graph, nullptr, &count);
  if (count == 0) return;
  std::vector<CUgraphNode> nodes(count);
  CUPOLA_CU(cuGraphGetNodes, graph, nodes.data(), &count);

  for (CUgraphNode node : nodes) {
    CUgraphNodeType type{};
    CUPOLA_CU(cuGraphNodeGetType, node, &type);
    if (type != CU_GRAPH_NODE_TYPE_MEMSET) continue;
    CUDA_MEMSET_NODE_PARAMS memset{};
    CUPOLA_CU(cuGraphMemsetNodeGetParams, node, &memset);
    const size_t bytes = memset.width * memset.elementSize;
    if (memset.value != 0 || memset.height > 1 || bytes > kMostBytes) continue;

    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
    auto* begin = reinterpret_cast<std::byte*>(memset.dst);
    const std::array<void*, 2> range{begin, begin + bytes};
    KernelTask::Arguments arguments;
    const CUDA_KERNEL_NODE_PARAMS parameters = clear_.node(range, arguments);
    const auto before = neighbours(node, CUPOLA_FUNCTION(driver, cuGraphNodeGetDependencies));
    const auto after = neighbours(node, CUPOLA_FUNCTION(driver, cuGraphNodeGetDependentNodes));
    CUPOLA_CU(cuGraphDestroyNode, node);
    CUgraphNode kernel = nullptr;
    CUPOLA_CU(cuGraphAddKernelNode, &kernel, graph, before.data(), before.size(), &parameters);
    for (CUgraphNode next : after)
      CUPOLA_CU(cuGraphAddDependencies, graph, &kernel, &next, nullptr, 1);
  }
}

}  // namespace cupola::cuda
