#pragma once

// What the product tactics share with their forms, each of which is one template.

#include <memory>

#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda {

/// The moments of each part of each row, which one product leaves for the next. See
/// kernels/mma/row_parts.cuh.
struct RowParts {
  Expr rows;
  int64_t count = 0, columns = 0;  ///< Of a row's parts, and of each.
  bool is_centred;
  Operand place = {};

  [[nodiscard]] int floats() const { return is_centred ? 2 : 1; }
};

/// A norm that a product has taken in. See kernels/gemm/folded_norm.cuh.
struct FoldedNorm {
  /// Float32 vectors along a layer's columns.
  struct Correction {
    std::optional<Value> sums, units;
  };

  Value x;                         ///< What is normalised.
  std::optional<Value> sum, mean;  ///< None for an RMS norm.
  Value squares, scale;
  std::vector<Correction> layers = {};
  Values outputs = {};  ///< What else the region makes of the normalised rows.
  /// Where its moments are, unless the product takes them itself.
  std::optional<RowParts> parts = {};
};

/// The moments of a product's first output, for a norm over the pixels of each image and groups of
/// columns. They are [images, groups, parts], and an offer's tiling gives its "moment_parts".
struct ResultMoments {
  Expr images, pixels;
  int group;
  Operand place = {};
};

/// A matmul or a convolution, and the region's outputs that follow from it.
struct Product {
  Value anchor;
  Values outputs;
  std::optional<FoldedNorm> norm = {};
  /// A second product. The outputs then read `anchor` as the sum of the two, or if they are of
  /// eight bits, and so have scales of their own, read each.
  std::optional<Value> addend = {};
  /// A max pool of the activated sums. The outputs then follow from that.
  std::optional<Value> pool = {};
  /// A pointwise layer on the first of the outputs.
  std::shared_ptr<const Product> next = {};
  /// A matmul of the same rows by other weights, whose sums the outputs read too.
  std::optional<Value> partner = {};
  std::optional<ResultMoments> moments = {};
  std::optional<RowParts> row_parts = {};  ///< Of the first output, for the product to measure.

  [[nodiscard]] int layers() const { return partner ? 2 : 1; }
  [[nodiscard]] bool takes_moments() const { return norm && !norm->parts; }
  [[nodiscard]] Values terms() const { return addend ? Values{anchor, *addend} : Values{anchor}; }
};

/// The gate that two matmuls make with their `outputs`, if those need nothing else of them.
std::optional<Product> as_gate(const Emitter& emitter, const Values& anchors,
                               const Values& outputs);

/// Prints the Epilogue and the Norm of a product whose depth is cut into `parts`, and in which so
/// many `blocks` have the same rows. Returns the two as arguments. See lane_columns() for the last
/// parameter.
std::string print_epilogue_and_norm(Instantiation& text, const Product& product, Results results,
                                    int parts, Expr blocks, int lane_columns);
/// How many adjacent columns a lane should hold, where a warp has `warp_columns` of the product's
/// `columns`: four, or more of results that take a byte each.
int lane_columns(const Graph& graph, const Product& product, Expr columns, int warp_columns,
                 int parts);
/// What a Config needs for wgmmas of a width: see add_promoted() in kernels/mma/wgmma.cuh.
std::vector<Wgmma> wgmmas_for(const Atom& atom, const Wgmma& wgmma);
/// Where the mean and the scale of each of a tile's rows go.
inline SharedArray moments(int rows) { return {"moments", SharedType::of(DType::f32), rows, 2}; }

/// What a product may use of the GPU.
struct Setting {
  CostModel cost;
  const Bindings& usual;
  double roofline;
  bool is_alone;  ///< In its kernel.

  [[nodiscard]] const Target& target() const { return cost.target(); }
};

struct Offer {
  Json tiling;
  Estimate estimate;
  Footprint footprint;
  int columns;  ///< Of a tile.
  /// Whether it gains by going the other way than the kernel before, to meet that one's last
  /// results in the cache.
  bool reverses = false;

  [[nodiscard]] double microseconds() const { return estimate.microseconds; }
};

/// One product's share of a kernel.
struct Member {
  Expr blocks;
  Footprint footprint;
  /// It may use `tile`, which is the block's number from this member's first, `trigger` and
  /// `backwards`.
  std::string statement;
};

struct Form {
  std::string_view name;
  std::vector<Offer> (*offer)(const Product& product, Emitter& emitter, const Setting& setting);
  Member (*print)(const Product& product, const Json& tiling, Instantiation& text,
                  const Problem& problem);
  /// The columns of a part, if a tiling were to measure `row_parts`, or 0 if it cannot.
  int (*part_columns)(const Json& tiling) = [](const Json&) { return 0; };
  /// Whether a tiling that it offered for a product still serves, now that this has parts to
  /// measure or a norm with parts.
  bool (*serves)(const Product& product, const Json& tiling, Emitter& emitter,
                 const Problem& problem) = nullptr;
};

extern const Form kPersistentForm, kHaloForm, kTmaForm, kStemForm, kSweptStemForm, kCpAsyncForm;

/// The form that offered a tiling.
const Form& form_of(const Json& tiling);

/// What every form offers for a product that has a `share` of the GPU, the best first.
std::vector<Offer> offers_for(const Product& product, double share, Emitter& emitter,
                              const Problem& problem);

/// The proposal of an offer for a product that has its kernel to itself.
Proposal proposal_of(const Offer& offer);

/// Adds one kernel for all the products. The config's "tilings" are an offer's for each.
void launch_products(const std::vector<Product>& products, const Json& config, Emitter& emitter,
                     const Problem& problem);

/// The kBand of kernels/mma/accumulators.cuh, for `slices` tiles of `columns` across a right factor
/// whose depth takes `depth_bytes`.
int band_of(int64_t slices, int columns, int64_t depth_bytes);

/// A proposal for each offer of a form that has the product to itself.
std::vector<Proposal> propose_alone(const Form& form, const Product& product, Emitter& emitter,
                                    const Problem& problem);

/// Whether a warp with this many `columns` can have whole blocks of 16 of each of a product's
/// layers.
inline bool shares_evenly(const Product& product, int columns) {
  return columns % (16 * product.layers()) == 0;
}

/// Whether weights that so many blocks read should leave the cache first, and so not push
/// activations out of it. They would do that even with room to spare.
inline bool are_read_once(Expr readers, const Problem& problem) {
  constexpr int64_t kFewReaders = 32;
  return !problem.are_weights_cached && readers.evaluate(problem.usual) <= kFewReaders;
}

}  // namespace cupola::cuda
