#include "cuda/driver/graph.h"

#include <list>

#include "base/check.h"
#include "cuda/driver/kernel_task.h"
#include "cuda/driver/memsets.h"

namespace cupola::cuda {
namespace {

/// The node that the next one captured on `stream` will follow, if that is a single kernel.
CUgraphNode last_kernel(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  CUPOLA_CU(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &edges, &count);
  if (count != 1) return nullptr;
  CUgraphNodeType type{};
  CUPOLA_CU(cuGraphNodeGetType, nodes[0], &type);
  return type == CU_GRAPH_NODE_TYPE_KERNEL ? nodes[0] : nullptr;
}

class GraphRecording final : public Recording {
 public:
  explicit GraphRecording(CUcontext context) : context_(context) {}
  GraphRecording(const GraphRecording&) = delete;
  GraphRecording& operator=(const GraphRecording&) = delete;
  ~GraphRecording() override {
    const ContextScope scope(context_);
    if (executable_) CUPOLA_CU_QUIETLY(cuGraphExecDestroy, executable_);
    if (graph_) CUPOLA_CU_QUIETLY(cuGraphDestroy, graph_);
  }

  void capture(CUstream stream, const std::vector<Launch>& launches, bool may_overlap) {
    const ContextScope scope(context_);
    CUPOLA_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    try {
      for (const Launch& launch : launches) add(launch, stream, may_overlap);
    } catch (...) {
      CUPOLA_CU_QUIETLY(cuStreamEndCapture, stream, &graph_);
      throw;
    }
    CUPOLA_CU(cuStreamEndCapture, stream, &graph_);
    for (const Launch& launch : launches) {
      if (const auto* task = dynamic_cast<const ClearingTask*>(launch.task.get())) {
        task->replace_memsets(graph_);
        break;
      }
    }
    CUPOLA_CU(cuGraphInstantiateWithFlags, &executable_, graph_, 0);
  }

  void replay(std::span<void* const> arguments, Stream stream) override {
    const ContextScope scope(context_);
    for (Movable& movable : movables_) {
      // This changes later launches only, so it need not wait for those in flight.
      if (movable.launch.patch(arguments)) {
        CUPOLA_CU(cuGraphExecKernelNodeSetParams, executable_, movable.node, &movable.parameters);
      }
    }
    for (Launch& launch : pinned_) {
      require(!launch.patch(arguments),
              "a recorded library call cannot follow a tensor that moves");
    }
    CUPOLA_CU(cuGraphLaunch, executable_, static_cast<CUstream>(stream));
  }

 private:
  /// A kernel that touches the caller's memory.
  struct Movable {
    Launch launch;
    CUgraphNode node;
    std::vector<void*> table = {};
    CUDA_KERNEL_NODE_PARAMS parameters = {};
  };

  void add(const Launch& launch, CUstream stream, bool may_overlap) {
    tasks_.push_back(launch.task);
    const auto* kernel = dynamic_cast<const KernelTask*>(launch.task.get());
    if (kernel && may_overlap && last_kernel(stream)) {
      kernel->launch_overlapped(launch.operands, stream);
    } else {
      launch.task->launch(launch.operands, stream);
    }
    if (launch.patches.empty()) return;
    if (!kernel) {
      pinned_.push_back(launch);
    } else if (!kernel->is_empty()) {
      Movable& movable = movables_.emplace_back(Movable{launch, last_kernel(stream)});
      movable.parameters = kernel->node(movable.launch.operands, movable.table);
    }
  }

  CUcontext context_;
  std::vector<std::shared_ptr<const Task>> tasks_;  ///< They own the code that the graph runs.
  std::list<Movable> movables_;                     ///< A list, as each points into itself.
  std::vector<Launch> pinned_;  ///< Library calls on the caller's memory, as the tuner makes.
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace

std::unique_ptr<Recording> record_graph(Gpu& gpu, CUstream stream,
                                        const std::vector<Launch>& launches) {
  auto recording = std::make_unique<GraphRecording>(gpu.context());
  recording->capture(stream, launches, gpu.target().capability() >= 90);
  return recording;
}

}  // namespace cupola::cuda
