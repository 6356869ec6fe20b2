#pragma once

// The moments of a product's result in the cp.async form: kernels/gemm/tile_moments.cuh.

#include "cuda/tactics/gemm/cp_async_tiling.h"

namespace cupola::cuda {

/// Drops the offers whose blocks do not each store a tile of one image.
void keep_for_moments(std::vector<Offer>& offers, const Product& product, const Emitter& emitter);

/// Returns what a block does once it has stored its tile, as an expression.
std::string print_tile_moments(Instantiation& text, const Product& product, const CpAsyncTiling& t);

}  // namespace cupola::cuda
