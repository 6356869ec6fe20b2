#include "cuda/driver/watch.h"

#include <array>
#include <bit>

#include "base/check.h"
#include "cuda/driver/graph.h"
#include "cuda/driver/kernel_task.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kPieceBytes = 32 << 10;

/// The kernel's `Checksum` takes no more than two of these, and lies before them.
struct Piece {
  const char* begin = nullptr;
  uint64_t bytes = 0;
};
constexpr size_t kChecksumPieces = 2;

std::vector<Piece> table_of(std::span<const std::string_view> watched) {
  std::vector<Piece> table(kChecksumPieces);
  for (const std::string_view tensor : watched) {
    for (size_t done = 0; done < tensor.size(); done += kPieceBytes) {
      table.push_back({tensor.data() + done, std::min(kPieceBytes, tensor.size() - done)});
    }
  }
  if (table.size() == kChecksumPieces) table.emplace_back();  // One block must run, to decide.
  return table;
}

Step watch_step(size_t pieces) {
  return {.kind = "cuda.kernel",
          .parameters = {{"sizes", Json::array()},
                         {"grid", {pieces, 1, 1}},
                         {"threads", kThreads},
                         {"shared_bytes", 0},
                         {"cluster", 1}}};
}

CUgraphNode add_kernel(CUgraph graph, std::span<const CUgraphNode> after, const KernelTask& kernel,
                       std::span<void* const> operands) {
  KernelTask::Arguments arguments;
  const CUDA_KERNEL_NODE_PARAMS parameters = kernel.node(operands, arguments);
  CUgraphNode node = nullptr;
  CUPOLA_CU(cuGraphAddKernelNode, &node, graph, after.data(), after.size(), &parameters);
  if (const std::optional<CUlaunchAttribute> grouping = kernel.grouping()) {
    CUPOLA_CU(cuGraphKernelNodeSetAttribute, node, grouping->id, &grouping->value);
  }
  return node;
}

class Watch final : public Recording {
 public:
  Watch(Gpu& gpu, const std::vector<Piece>& table, std::vector<Launch> launches,
        std::string_view cubin)
      : gpu_(gpu),
        launches_(std::move(launches)),
        checksum_(gpu, watch_step(table.size() - kChecksumPieces), cubin, {}),
        table_(gpu.allocate(std::ssize(std::as_bytes(std::span(table))))) {
    gpu.copy(table_.get(), table.data(), std::ssize(std::as_bytes(std::span(table))));
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() override {
    const ContextScope scope(gpu_.context());
    if (executable_) CUPOLA_CU_QUIETLY(cuGraphExecDestroy, executable_);
    if (graph_) CUPOLA_CU_QUIETLY(cuGraphDestroy, graph_);
  }

  void replay(std::span<void* const> /*arguments*/, Stream stream) override {
    const ContextScope scope(gpu_.context());
    if (gpu_.is_capturing(stream)) [[unlikely]] {
      add_to_capture(static_cast<CUstream>(stream));
      return;
    }
    if (!executable_) [[unlikely]]
      instantiate();
    CUPOLA_CU(cuGraphLaunch, executable_, static_cast<CUstream>(stream));
  }

 private:
  void instantiate() {
    const BesideCapture beside;
    if (graph_) CUPOLA_CU(cuGraphDestroy, std::exchange(graph_, nullptr));
    CUPOLA_CU(cuGraphCreate, &graph_, 0);
    add_nodes(graph_, {});
    CUPOLA_CU(cuGraphInstantiateWithFlags, &executable_, graph_, 0);
  }

  /// The caller's own graph then follows the weights too, each time that it is replayed.
  void add_to_capture(CUstream stream) const {
    extend_capture(stream, std::bind_front(&Watch::add_nodes, this));
  }

  /// Gives the conditional node, which is the last.
  CUgraphNode add_nodes(CUgraph graph, std::span<const CUgraphNode> after) const {
    CUgraphConditionalHandle handle = 0;
    CUPOLA_CU(cuGraphConditionalHandleCreate, &handle, graph, gpu_.context(), 0, 0);
    const std::array<void*, 3> operands{table_.get() + kChecksumPieces * sizeof(Piece),
                                        table_.get(), std::bit_cast<void*>(handle)};
    CUgraphNode checksum = add_kernel(graph, after, checksum_, operands), conditional = nullptr;

    CUgraphNodeParams parameters{};
    parameters.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
    parameters.conditional = {
        .handle = handle, .type = CU_GRAPH_COND_TYPE_IF, .size = 1, .ctx = gpu_.context()};
    CUPOLA_CU(cuGraphAddNode, &conditional, graph, &checksum, nullptr, 1, &parameters);
    CUgraph body = parameters.conditional.phGraph_out[0];
    std::vector<CUgraphNode> last;
    for (const Launch& launch : launches_) {
      const auto& kernel = dynamic_cast<const KernelTask&>(*launch.task);
      if (!kernel.is_empty()) last = {add_kernel(body, last, kernel, launch.operands)};
    }
    return conditional;
  }

  Gpu& gpu_;
  std::vector<Launch> launches_;
  KernelTask checksum_;
  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  Memory table_;
};

}  // namespace

std::string_view watcher_source() {
  static const std::string source = fmt::format(
      "constexpr unsigned kThreads = {}, kPieceBytes = {};\n#include \"generic/watch.cuh\"\n",
      kThreads, kPieceBytes);
  return source;
}

std::unique_ptr<Recording> watch(Gpu& gpu, std::span<const std::string_view> watched,
                                 std::vector<Launch> launches, std::string_view cubin) {
  const BesideCapture beside;
  return std::make_unique<Watch>(gpu, table_of(watched), std::move(launches), cubin);
}

}  // namespace cupola::cuda
