#include "cuda/driver/graph.h"

#include <algorithm>
#include <list>
#include <set>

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
  explicit GraphRecording(Gpu& gpu)
      : gpu_(gpu), context_(gpu.context()), may_overlap_(hardware_of(gpu.target()).has.pdl) {}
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
    if (gpu_.is_capturing(stream)) [[unlikely]] {
      add_to_capture(static_cast<CUstream>(stream));
    } else {
      CUPOLA_CU(cuGraphLaunch, executable_, static_cast<CUstream>(stream));
    }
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
    if (!kernel.may_overlap()) solitary_.insert(added.node);
    for (CUgraphNode last : last_) {
      CUgraphNodeType type{};
      CUPOLA_CU(cuGraphNodeGetType, last, &type);
      CUgraphEdgeData edge{};
      const bool is_apart =
          solitary_.contains(last) || !kernel.may_overlap() || kernel.is_cooperative();
      if (may_overlap_ && !is_apart && last_.size() == 1 && type == CU_GRAPH_NODE_TYPE_KERNEL) {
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
  }

  /// A copy of the graph, on the addresses that it was recorded with.
  void add_to_capture(CUstream stream) const {
    extend_capture(stream, [&](CUgraph outer, std::span<const CUgraphNode> after) {
      CUgraphNode child = nullptr;
      CUPOLA_CU(cuGraphAddChildGraphNode, &child, outer, after.data(), after.size(), graph_);
      return child;
    });
  }

  Gpu& gpu_;
  CUcontext context_;
  bool may_overlap_;
  std::vector<std::shared_ptr<const Task>> tasks_;  ///< They own the code that the graph runs.
  std::list<Movable> movables_;                     ///< A list, as each points into itself.
  std::set<CUgraphNode> solitary_;                  ///< Kernels that overlap neither neighbour.
  Nodes last_;                                      ///< What the next node must follow.
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

/// Graphs, with direct calls of a library between them.
class Pieces final : public Recording {
 public:
  struct Piece {
    std::unique_ptr<GraphRecording> graph;
    std::vector<Launch> calls;
  };

  Pieces(std::vector<Piece> pieces, bool could_be_fewer)
      : pieces_(std::move(pieces)), could_be_fewer_(could_be_fewer) {}

  void replay(std::span<void* const> arguments, Stream stream) override {
    for (auto& [graph, calls] : pieces_) {
      if (graph) graph->replay(arguments, stream);
      for (Launch& call : calls) {
        call.patch(arguments);
        call.task->launch(call.operands, stream);
      }
    }
  }

  [[nodiscard]] bool is_in_pieces() const override { return could_be_fewer_; }

 private:
  std::vector<Piece> pieces_;
  bool could_be_fewer_;
};

/// What the launches from `first` to `end` wait for, when all before them are done.
Waits waits_among(const Waits& waits, int64_t first, int64_t end) {
  Waits among;
  for (int64_t launch = first; launch < end && !waits.empty(); ++launch) {
    std::vector<int>& earlier = among.emplace_back();
    for (int other : waits[launch]) {
      if (other >= first) earlier.push_back(static_cast<int>(other - first));
    }
  }
  return among;
}

/// With no `stream` to capture on, every call of a library is direct.
std::vector<Pieces::Piece> pieces_of(Gpu& gpu, std::span<const Launch> launches, const Waits& waits,
                                     CUstream stream) {
  const auto is_direct = [&](const Launch& launch) {
    return !kernel_of(launch) && (!stream || !launch.patches.empty());
  };
  std::vector<Pieces::Piece> pieces;
  for (auto first = launches.begin(); first != launches.end();) {
    const auto end = std::find_if(first, launches.end(), is_direct);
    auto& [graph, calls] = pieces.emplace_back();
    if (first != end) {
      graph = std::make_unique<GraphRecording>(gpu);
      graph->add_nodes({first, end},
                       waits_among(waits, first - launches.begin(), end - launches.begin()),
                       stream);
    }
    first = std::find_if_not(end, launches.end(), is_direct);
    calls.assign(end, first);
  }
  return pieces;
}

}  // namespace

void extend_capture(CUstream stream, const AddNodes& add_nodes) {
  CUstreamCaptureStatus status{};
  CUgraph graph = nullptr;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  CUPOLA_CU(cuStreamGetCaptureInfo, stream, &status, nullptr, &graph, &nodes, &edges, &count);
  const std::vector<CUgraphNode> after(nodes, nodes + count);
  CUgraphNode last = add_nodes(graph, after);
  CUPOLA_CU(cuStreamUpdateCaptureDependencies, stream, &last, nullptr, 1,
            CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

std::unique_ptr<Recording> record_graph(Gpu& gpu, const std::vector<Launch>& launches,
                                        const Waits& waits, const CaptureStream& with_stream) {
  std::vector<Pieces::Piece> pieces;
  const auto record = [&](CUstream stream) { pieces = pieces_of(gpu, launches, waits, stream); };
  const bool needs_stream = std::ranges::any_of(
      launches, [](const Launch& launch) { return !kernel_of(launch) && launch.patches.empty(); });
  const bool has_captured = needs_stream && with_stream(record);
  if (!has_captured) record(nullptr);
  for (const auto& [graph, calls] : pieces) {
    if (graph) graph->instantiate();
  }
  if (pieces.size() == 1 && pieces[0].calls.empty()) return std::move(pieces[0].graph);
  return std::make_unique<Pieces>(std::move(pieces), needs_stream && !has_captured);
}

}  // namespace cupola::cuda
