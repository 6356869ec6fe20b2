#pragma once

// A layer norm or an RMS norm inside the product that follows it.

#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// Has the emitter compute a product of normalised rows from the rows themselves, if it can. These
/// must be in memory. `others` are the outputs that follow from the norm alone.
std::optional<Product> fold_norm(Emitter& emitter, const Product& product, const Values& others,
                                 const std::optional<RowParts>& parts = {});

/// Whether a folded layer's weights can be packed for tiles of so many columns. One packing step
/// cannot pad them after it has reduced them.
bool packs_in_tiles(const Graph& graph, const Product& product, int columns);

/// Defines the struct Norm of kernels/gemm/folded_norm.cuh, and returns it as an argument. If it
/// has outputs, so many `blocks` share the storing of each row, and `results` are the product's.
std::string print_norm(Instantiation& text, const Product& product,
                       const std::optional<Results>& results = {}, Expr blocks = 1);

}  // namespace cupola::cuda
