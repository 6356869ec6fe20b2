#pragma once

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

/// Runs `capture` with an idle stream, or returns false if no stream may be captured now.
using CaptureStream = std::function<bool(const std::function<void(CUstream)>& capture)>;

/// Adds nodes to a graph after some of its own, and gives the last.
using AddNodes = std::function<CUgraphNode(CUgraph graph, std::span<const CUgraphNode> after)>;
/// Adds them at the end of what is being captured on `stream`.
void extend_capture(CUstream stream, const AddNodes& add_nodes);

/// The launches as one CUDA graph, or as several with a library called directly between them. A
/// library's call is direct if no stream may be captured, or if it uses the caller's tensors, which
/// only our own kernels can follow within a graph.
std::unique_ptr<Recording> record_graph(Gpu& gpu, const std::vector<Launch>& launches,
                                        const Waits& waits, const CaptureStream& with_stream);

}  // namespace cupola::cuda
