#include "cuda/driver/graph.h"

#include <algorithm>
#include <list>

#include "base/check.h"
#include "cuda/driver/kernel_task.h"
#include "cuda/driver/memsets.h"
#include "cuda/hardware.h"
#include "runtime/nvtx.h"

namespace cupola::cuda {
namespace {

const KernelTask* kernel_of(const Launch& launch) {
  return dynamic_cast<const KernelTask*>(launch.task.get());
}

/// Our own kernels are added as nodes. Only a library's calls are captured, each by itself.
class GraphRecording final : public Recording {
 public:
  explicit GraphRecording(const Gpu& gpu)
      : context_(gpu.context()), may_overlap_(hardware_of(gpu.target()).has.pdl) {}
  GraphRecording(const GraphRecording&) = delete;
  GraphRecording& operator=(const GraphRecording&) = delete;
  ~GraphRecording() override {
    const ContextScope scope(context_);
    if (executable_) CUPOLA_CU_QUIETLY(cuGraphExecDestroy, executable_);
    if (graph_) CUPOLA_CU_QUIETLY(cuGraphDestroy, graph_);
  }

  /// Only a library's call needs `stream`.
  void add_nodes(std::span<const Launch> launches, const Waits& waits, CUstream stream) {
    const ContextScope scope(context_);
    CUPOLA_CU(cuGraphCreate, &graph_, 0);
    std::vector<Nodes> ends;  // By launch.
    for (const Launch& launch : launches) {
      const NvtxRange range(launch.note);
      tasks_.push_back(launch.task);
      if (!waits.empty()) follow(waits[ends.size()], ends);
      if (const KernelTask* kernel = kernel_of(launch)) {
        add(*kernel, launch);
      } else {
        capture(launch, stream);
      }
      ends.push_back(last_);
    }
    for (const Launch& launch : launches) {
      if (const auto* task = dynamic_cast<const ClearingTask*>(launch.task.get())) {
        task->replace_memsets(graph_);
        break;
      }
    }
  }

  void instantiate() {
    const ContextScope scope(context_);
    CUPOLA_CU(cuGraphInstantiateWithFlags, &executable_, graph_, 0);
  }

  void replay(std::span<void* const> arguments, Stream stream) override {
    const ContextScope scope(context_);
    for (Movable& movable : movables_) {
      // This changes later launches only, so it need not wait for those in flight.
      if (movable.launch.patch(arguments)) {
        movable.kernel.follow(movable.launch.operands, movable.arguments);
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
  using Nodes = std::vector<CUgraphNode>;

  /// A kernel that touches the caller's memory.
  struct Movable {
    const KernelTask& kernel;
    Launch launch;
    CUgraphNode node;
    KernelTask::Arguments arguments = {};
    CUDA_KERNEL_NODE_PARAMS parameters = {};
  };

  void follow(const std::vector<int>& earlier, const std::vector<Nodes>& ends) {
    last_.clear();
    for (int launch : earlier) {
      // A launch with nothing to do ends where those before it do, so a node may come up twice.
      for (CUgraphNode node : ends[launch]) {
        if (std::ranges::count(last_, node) == 0) last_.push_back(node);
      }
    }
  }

  void add(const KernelTask& kernel, const Launch& launch) {
    if (kernel.is_empty()) return;
    Movable& added = movables_.emplace_back(Movable{kernel, launch, nullptr});
    added.parameters = kernel.node(added.launch.operands, added.arguments);
    CUPOLA_CU(cuGraphAddKernelNode, &added.node, graph_, nullptr, 0, &added.parameters);
    if (const std::optional<CUlaunchAttribute> grouping = kernel.grouping()) {
      CUPOLA_CU(cuGraphKernelNodeSetAttribute, added.node, grouping->id, &grouping->value);
    }
    for (CUgraphNode last : last_) {
      CUgraphNodeType type{};
      CUPOLA_CU(cuGraphNodeGetType, last, &type);
      CUgraphEdgeData edge{};
      if (may_overlap_ && !kernel.is_cooperative() && last_.size() == 1 &&
          type == CU_GRAPH_NODE_TYPE_KERNEL) {
        edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
        edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
      }
      CUPOLA_CU(cuGraphAddDependencies, graph_, &last, &added.node, &edge, 1);
    }
    last_ = {added.node};
    if (launch.patches.empty()) movables_.pop_back();
  }

  void capture(const Launch& launch, CUstream stream) {
    CUPOLA_CU(cuStreamBeginCaptureToGraph, stream, graph_, last_.data(), nullptr, last_.size(),
              CU_STREAM_CAPTURE_MODE_RELAXED);
    try {
      launch.task->launch(launch.operands, stream);
      CUstreamCaptureStatus status{};
      const CUgraphNode* nodes = nullptr;
      const CUgraphEdgeData* edges = nullptr;
      size_t count = 0;
      CUPOLA_CU(cuStreamGetCaptureInfo, stream, &status, nullptr, nullptr, &nodes, &edges, &count);
      last_.assign(nodes, nodes + count);
    } catch (...) {
      CUPOLA_CU_QUIETLY(cuStreamEndCapture, stream, &graph_);
      throw;
    }
    CUPOLA_CU(cuStreamEndCapture, stream, &graph_);
    if (!launch.patches.empty()) pinned_.push_back(launch);
  }

  CUcontext context_;
  bool may_overlap_;
  std::vector<std::shared_ptr<const Task>> tasks_;  ///< They own the code that the graph runs.
  std::list<Movable> movables_;                     ///< A list, as each points into itself.
  std::vector<Launch> pinned_;  ///< Library calls on the caller's memory, as the tuner makes.
  Nodes last_;                  ///< What the next node must follow.
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

/// Graphs of our own kernels, with direct calls of a library between them. It has no branches.
class Pieces final : public Recording {
 public:
  Pieces(const Gpu& gpu, std::span<const Launch> launches) {
    for (auto first = launches.begin(); first != launches.end();) {
      const auto end = std::find_if_not(first, launches.end(), kernel_of);
      Piece& piece = pieces_.emplace_back();
      if (first != end) {
        piece.kernels = std::make_unique<GraphRecording>(gpu);
        piece.kernels->add_nodes({first, end}, {}, nullptr);
        piece.kernels->instantiate();
      }
      first = std::find_if(end, launches.end(), kernel_of);
      piece.calls.assign(end, first);
    }
  }

  void replay(std::span<void* const> arguments, Stream stream) override {
    for (auto& [kernels, calls] : pieces_) {
      if (kernels) kernels->replay(arguments, stream);
      for (Launch& call : calls) {
        call.patch(arguments);
        call.task->launch(call.operands, stream);
      }
    }
  }

  [[nodiscard]] bool is_in_pieces() const override { return true; }

 private:
  struct Piece {
    std::unique_ptr<GraphRecording> kernels;
    std::vector<Launch> calls;
  };

  std::vector<Piece> pieces_;
};

}  // namespace

std::unique_ptr<Recording> record_graph(Gpu& gpu, const std::vector<Launch>& launches,
                                        const Waits& waits, const CaptureStream& with_stream) {
  auto whole = std::make_unique<GraphRecording>(gpu);
  const auto add_nodes = [&](CUstream stream) { whole->add_nodes(launches, waits, stream); };
  if (std::ranges::all_of(launches, kernel_of)) {
    add_nodes(nullptr);
  } else if (!with_stream(add_nodes)) {
    return std::make_unique<Pieces>(gpu, launches);
  }
  whole->instantiate();
  return whole;
}

}  // namespace cupola::cuda
