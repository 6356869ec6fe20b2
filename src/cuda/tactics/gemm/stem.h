#pragma once

// What the two forms of a first layer share.

#include "cuda/tactics/gemm/product.h"

namespace cupola::cuda {

/// A convolution on so few channels that a pixel is one chunk or less, and any pool after it.
struct StemWork {
  Planar planar;
  const Atom& atom;
  DType dtype;     ///< Of the image.
  int channels;    ///< Padded, so that adjacent windows start whole chunks apart.
  int line_steps;  ///< Of the depth, for each line of the filter.
  /// Of the pool, or of one that changes nothing.
  std::array<Window, 2> pool = {};
  Shape pooled = planar.result;
  bool has_pool = false;

  [[nodiscard]] int steps() const { return planar.down.taps * line_steps; }
};

std::optional<StemWork> find_stem(const Product& product, Emitter& emitter);

/// The weights as [columns, depth], with each line padded to whole steps.
Value padded_filter(Builder& b, const StemWork& stem, int tile_columns);

// Each of these defines the structs that it names, and returns them as arguments.

/// Image, after the ImageSizes.
std::array<std::string, 2> print_image(Instantiation& text, const StemWork& stem);
/// Activation and Epilogue, which come before and after the pool.
std::array<std::string, 2> print_round_pool(Instantiation& text, const Product& product,
                                            const StemWork& stem);

}  // namespace cupola::cuda
