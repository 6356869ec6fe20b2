#pragma once

// A convolution of an image whose pixels repeat, as they do after a nearest-neighbour resize.
// Several taps then read one pixel. Which do depends only on a result's place among the repeats,
// its phase, so each phase is a convolution of the small image by a filter of summed taps.

#include "ir/builder.h"

namespace cupola {

struct Phases {
  Ints counts;  ///< For each spatial axis, how often a pixel repeats.
  Ints taps;    ///< Of the summed filters.

  [[nodiscard]] int64_t total() const;
};

/// None unless each phase has as many results and taps as the others, and fewer taps than before.
std::optional<Phases> phases_of(const Graph& graph, const Node& convolution);

/// The same, if the convolution's weights are known to bear it.
std::optional<Phases> summable_phases(const Graph& graph, const Node& convolution);

/// The image with each pixel once.
Value without_repeated_pixels(Builder& builder, Value image, const Phases& phases);

/// [phases, columns, taps..., channels], rounded once. Along an axis, the first tap of phase p
/// reads floor((p - padding) / count) pixels on from its result.
Value summed_filters(Builder& builder, const Node& convolution, const Phases& phases);

}  // namespace cupola
