#pragma once

// The rewrites of a whole graph. pipeline.cpp gives their order. They match structure, never a
// model's name or its sizes, and never compute on weights: they build that arithmetic as nodes,
// which fold_constants() splits off at the end.

#include <functional>
#include <set>

#include "ir/graph.h"

namespace cupola {

struct PassContext {
  /// What float32 layers are to be computed in, if not float32.
  std::optional<DType> precision;
  /// Whether the only output of a graph of constants, a single boolean, is true.
  std::function<bool(const Graph&)> holds;
  /// Which of optional_rewrites() to leave out.
  std::set<std::string> without = {};
  /// The weights that stay in the model's own tensors. A rewrite should not have them copied.
  std::set<std::string> live = {};

  /// Whether `value` is one of those, or a view of one.
  [[nodiscard]] bool is_live(const Graph& graph, Value value) const;

  /// The dtype that the operands of a layer in `dtype` end up in.
  [[nodiscard]] DType stored_as(DType dtype) const {
    return dtype == DType::f32 ? precision.value_or(dtype) : dtype;
  }
};

/// Local algebra: merges views, drops ops that do nothing, computes before broadcasting rather
/// than after, and makes literals of empty tensors, which later stages need not then consider.
Graph simplify(const Graph& graph, const PassContext& context);

/// Computes equal values once.
Graph merge_equal_values(const Graph& graph, const PassContext& context);

/// Moves permutes and reshapes below the ops that follow them. The permutes around each
/// convolution then meet and cancel, which makes a network channels-last throughout, and each
/// epilogue sits directly on its anchor.
Graph sink_views(const Graph& graph, const PassContext& context);

/// Computes only the rows of a layer that a later slice keeps, and likewise of the work between the
/// two. So a transformer's last block ends with one token, if only that goes to its head.
Graph hoist_slices(const Graph& graph, const PassContext& context);

/// Moves a norm below the views that pad its rows or cut them into windows for a layer, so that it
/// stores them as the layer reads them.
Graph normalize_in_windows(const Graph& graph, const PassContext& context);

/// Makes one `quantize` of a rounding, a clamp and a cast, and removes the zero points that it can.
Graph recognize_quantization(const Graph& graph, const PassContext& context);

/// Takes the NaNs that a model passes round a quantisation to the results of the layers that read
/// it, so that those can multiply integers.
Graph carry_nans(const Graph& graph, const PassContext& context);

/// Has a layer whose input and weights are both dequantised multiply the integers themselves, and
/// scale its sums.
Graph multiply_integers(const Graph& graph, const PassContext& context);

/// Takes a max pool above the dequantising of its input, so that it compares the integers.
Graph pool_integers(const Graph& graph, const PassContext& context);

/// Has the other layers, and gathers, dequantise their weights in each call, where those would be
/// folded into floats.
Graph keep_weights_narrow(const Graph& graph, const PassContext& context);

/// Moves the constant scale before a `quantize` into the scales and the bias of the layer that
/// makes its operand, so that a result takes one multiply-add for each of its terms.
Graph fold_result_scales(const Graph& graph, const PassContext& context);

/// Gives each reader of a dequantised value a copy of that arithmetic to fuse, so that only the
/// narrow value is stored.
Graph dequantize_in_readers(const Graph& graph, const PassContext& context);

/// Folds a constant scale for each channel into the weights before it, and adds up the constant
/// shifts. That is all there is to batch norm at inference. After integer weights, the scales
/// only become one.
Graph fold_scales(const Graph& graph, const PassContext& context);

/// Moves a linear layer below the sum or mean that follows it, where it has fewer rows to multiply,
/// and makes one layer of two in a row where that is less arithmetic.
Graph shorten_linear_maps(const Graph& graph, const PassContext& context);

/// Makes one matmul of those that multiply the same input by different weights, as the query, key
/// and value projections do.
Graph merge_sibling_matmuls(const Graph& graph, const PassContext& context);

/// Makes two layers of a wide one whose halves only meet element by element, as in GEGLU. The gate
/// is then an epilogue.
Graph split_gates(const Graph& graph, const PassContext& context);

/// Restates a rotary embedding as scalar work on a head and on its swapped halves. It then shares a
/// kernel with the norm before it, and is done once for the queries and keys of one projection.
Graph fuse_rotations(const Graph& graph, const PassContext& context);

/// Quantises a tensor as a whole, with a scale for each column, if its slices are all quantised.
/// The layer that makes the queries, keys and values can then store bytes.
Graph quantize_before_slicing(const Graph& graph, const PassContext& context);

/// Quantises the parts of a concatenation, which their own kernels can then store as bytes.
Graph quantize_before_concatenating(const Graph& graph, const PassContext& context);

/// Makes one bag of those that are alike but for their tables, so that one launch takes them all.
/// Where they are concatenated, their results already lie side by side.
Graph merge_bags(const Graph& graph, const PassContext& context);

/// Puts the layers that read one input, and stay separate, next to each other, where one launch can
/// take them all.
Graph gather_siblings(const Graph& graph, const PassContext& context);

/// Has the result of two chained matmuls stored transposed, if it is read that way and only so are
/// its rows whole 16-byte chunks. One kernel can then run both, and write that layout.
Graph store_aligned(const Graph& graph, const PassContext& context);

/// Makes one convolution of the sum of two on one input, where one's window holds the other's, as
/// in a RepVGG block.
Graph merge_parallel_convolutions(const Graph& graph, const PassContext& context);

/// Lets a convolution of an image whose pixels repeat add up the taps that read one pixel, where
/// the weights allow it. A tactic may then give each phase of the result a smaller filter.
Graph allow_summed_taps(const Graph& graph, const PassContext& context);

/// Makes attention of matmul, scaling, softmax and matmul, so that the scores are never stored.
/// It takes in scalings, biases and masks, and finds the key and value heads that only repeat.
Graph recognize_attention(const Graph& graph, const PassContext& context);

/// Makes a `routed` product of a batched matmul whose matrices are gathered, so that they are read
/// where they lie.
Graph recognize_routing(const Graph& graph, const PassContext& context);

/// Removes a constant attention mask that keeps everything, or that is causal.
Graph drop_idle_masks(const Graph& graph, const PassContext& context);

/// Computes float32 matmuls, convolutions and attention in `context.precision`, much as
/// torch.autocast does: what follows them stays narrow until an op needs the range.
Graph narrow_precision(const Graph& graph, const PassContext& context);

/// The passes that can change how a result is rounded, and that a model can do without.
std::vector<std::string> optional_rewrites();

/// Runs all the passes.
Graph optimize(Graph graph, const PassContext& context);

/// Runs one pass, by its name above.
Graph run_pass(std::string_view name, const Graph& graph, const PassContext& context);

}  // namespace cupola
