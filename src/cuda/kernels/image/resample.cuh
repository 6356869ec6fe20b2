#pragma once

// The op `resample`. Each axis has a printed functor for its taps, whose
// `look_up(pixel, tap, size, taps)` gives one tap of each result in a run of kWidth along x.

#include "image/pixels.cuh"

namespace resample {

template <class Index, class Sum>
struct Tap {
  Index position;  ///< -1 if it lies outside, and the weight is then zero.
  Sum weight;

  template <class Integer>
  static CUPOLA_DEVICE Tap within(Index size, Integer position, Sum weight) {
    return 0 <= position && position < size ? Tap{Index(position), weight} : Tap{-1, 0};
  }
};

/// The taps of an axis that the image lacks.
struct Absent {
  template <class Index, class Sum>
  CUPOLA_DEVICE void look_up(const Pixel<Index>&, Index, Index, Tap<Index, Sum>* taps) const {
    *taps = {0, 1};
  }
};

template <class Deep, class Down, class Along>
struct Axes {
  Deep deep;
  Down down;
  Along along;
};

template <class Index>
struct Sizes {
  Pixel<Index> input, result;
  Index deep_taps, down_taps, along_taps;
};

/// For any positions, and few taps: a thread finds those of one pixel, and applies them to several
/// channels.
template <class Config, class Input, class Taps, class Output>
CUPOLA_DEVICE void sample(const Sizes<typename Config::Index>& sizes, const Input& input,
                          const Taps& axes, const Output& output) {
  using Index = typename Config::Index;
  using Sum = Wide<typename Config::Element>;
  const ThreadTile<Config> tile(sizes.result);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!tile.exists()) return;

  Tap<Index, Sum> deep[Config::kDeepTaps], down[Config::kDownTaps], along[Config::kAlongTaps];
  const auto look_up = [&]<int kCount>(const auto& axis, Index size,
                                       Tap<Index, Sum>(&taps)[kCount]) {
    CUPOLA_UNROLL for (Index i = 0; i < kCount; ++i) axis.look_up(tile.first, i, size, &taps[i]);
  };
  look_up(axes.deep, sizes.input.z, deep);
  look_up(axes.down, sizes.input.y, down);
  look_up(axes.along, sizes.input.x, along);

  Sum sums[Config::kChannels] = {};
  CUPOLA_UNROLL for (const auto& z : deep) {
    CUPOLA_UNROLL for (const auto& y : down) {
      CUPOLA_UNROLL for (const auto& x : along) {
        const bool is_inside = (z.position | y.position | x.position) >= 0;
        const Sum weight = is_inside ? z.weight * y.weight * x.weight : 0;
        CUPOLA_UNROLL for (int channel = 0; channel < Config::kChannels; channel += Input::kWidth) {
          const Pixel<Index> at{tile.first.image, z.position, y.position, x.position,
                                tile.first.channel + channel};
          Sum run[Input::kWidth];
          read_or(Sum(0), input, at, is_inside, run);
          CUPOLA_UNROLL for (int i = 0; i < Input::kWidth; ++i) sums[channel + i] +=
              weight * run[i];
        }
      }
    }
  }
  tile.store(output, [&](int, int, int channel) { return sums[channel]; });
}

}  // namespace resample
