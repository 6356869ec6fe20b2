#pragma once

// A first layer and the max pool after it, on many images, by Hopper's wgmma.
//
// The product is transposed. The weights of 64 output channels are its left factor, and stay in
// registers. The right one is a line of windows, of which shared memory has a row for each window
// in each line of the input. A block sweeps down a strip of an image with a ring of those lines,
// and meets after each line of the result. One warpgroup multiplies, and pools down the strip in
// registers. The other does the rest: in turn it brings in the input for two lines, and pools along
// one and stores it.

#include "core/pdl.cuh"
#include "gemm/stem_output.cuh"
#include "mma/stage.cuh"
#include "mma/wgmma.cuh"

namespace swept_stem {

/// A strip has kStripHeight by kStripWidth of the pool's results, and kPixels of the convolution's
/// to a line. The pool's stride down is 2, with two or three taps, and it has no dilation. `Image`
/// is as in gemm/stem.cuh, and the others as in stem::Pool.
template <class Config, class Image, class Activation, class Epilogue>
class Block {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  using Chunk = Run<u32, 4>;
  static constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr Window kPoolDown = Config::kPoolDown, kPoolAlong = Config::kPoolAlong;
  static constexpr int kChannels = Config::kChannels, kChunk = kChunkElements<T>;
  static constexpr int kColumns = kWarpgroupRows;
  /// A line is two products, so that the second hides the scalar work on the first.
  static constexpr int kHalf = Config::kPixels / 2, kAccumulators = kHalf / kMmaColumns;
  using Sums = Accumulator[kAccumulators];
  static constexpr int kSlices = (Config::kResultColumns + kColumns - 1) / kColumns;
  static constexpr int kLineSteps = (kAlong.taps * kChannels + 2 * kChunk - 1) / (2 * kChunk);
  /// Adjacent windows start one chunk apart, so each chunk of a line goes into this many.
  static constexpr int kCopies = 2 * kLineSteps, kLineChunks = Config::kPixels + kCopies - 1;
  static constexpr int kSteps = kDown.taps * kLineSteps, kThreads = 2 * kWarpgroupThreads;
  static constexpr u32 kRing = kDown.reach(3);
  static_assert(kAlong.stride * kChannels == kChunk && kPoolDown.stride == 2);

 public:
  CUPOLA_DEVICE Block(u32 number, ImageSizes<Index> sizes, Index pooled_height, Index pooled_width,
                      const Image& image, const Epilogue& epilogue)
      : shared_(dynamic_shared<typename Config::Shared>()),
        sizes_(sizes),
        pooled_height_(pooled_height),
        pooled_width_(pooled_width),
        image_(image),
        epilogue_(epilogue),
        column_(number % kSlices * kColumns),
        strip_(pooled_height, pooled_width, number / kSlices),
        top_(kPoolDown.first_read(strip_.y)),
        left_(op::max<Index>(kPoolAlong.first_read(strip_.x), 0)),
        height_(op::min<Index>(Config::kStripHeight, pooled_height - strip_.y)) {}

  /// `filter` has each warp's fragments, step by step. A lane's two rows are adjacent channels.
  CUPOLA_DEVICE void run(const void* filter, const Activation& activation, Trigger trigger) {
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
    store_lines(load_lines<kDown.reach(4 - kPoolDown.taps), kThreads>(0), 0);
    if (uniform_number<kWarpgroupThreads>() == 0) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(168));
      multiply_lines(filter, activation);
    } else {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(88));
      move_lines();
    }
    trigger.reach(Trigger::kAfterLoad), trigger.reach(Trigger::kAfterMath);
  }

 private:
  /// A thread's chunks of some lines of the input, which a team of kTeam threads loads.
  template <int kLines, int kTeam>
  struct Loaded {
    static constexpr int kCount = (kLines * kLineChunks + kTeam - 1) / kTeam;
    f32 values[kCount][kAlong.stride][kChannels];
  };

  static CUPOLA_DEVICE void meet() { meet_in_block<kThreads>(); }

  /// Of the convolution's result. Line 2 * y starts the windows of the pool's line y.
  CUPOLA_DEVICE u32 lines() const { return kPoolDown.reach(height_); }

  CUPOLA_DEVICE void multiply_lines(const void* filter, Activation activation) {
    const u32 channel = column_ + threadIdx.x / 32 * kMmaRows;
    const auto* fragments = static_cast<const Chunk*>(filter) + threadIdx.x % 32;
    CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step) {
      const auto [words] = fragments[(channel / kMmaRows * kSteps + step) * 32];
      weights_[step] = {words[0], words[1], words[2], words[3]};
    }
    activation.prefetch(
        0, 0, op::min<Index>(channel / 2 + fragment_row(), Config::kResultColumns / 2 - 1));
    pin(weights_);
    meet();
#pragma unroll 1
    for (u32 line = 0; line < lines(); line += 2) {
      take<true>(line, activation);
      if (line + 1 < lines()) take<false>(line + 1, activation);
    }
  }

  CUPOLA_DEVICE void move_lines() const {
    meet();
#pragma unroll 1
    for (u32 line = 0; line < lines(); ++line) {
      if (line % 2 != kPoolDown.taps % 2) {
        const u32 next = line * kDown.stride + kDown.span();
        store_lines(load_lines<2 * kDown.stride, kWarpgroupThreads>(next), next);
      } else if (line >= kPoolDown.taps) {
        pool((line - kPoolDown.taps) / 2);
      }
      meet();
    }
    pool(height_ - 1);
  }

  /// Lines count from the strip's first. With no branch, all the loads go out together.
  template <int kLines, int kTeam>
  CUPOLA_DEVICE Loaded<kLines, kTeam> load_lines(u32 first) const {
    Loaded<kLines, kTeam> loaded;
    CUPOLA_UNROLL for (int i = 0; i < loaded.kCount; ++i) {
      const u32 number = i * kTeam + threadIdx.x % kTeam;
      CUPOLA_UNROLL for (int x = 0; x < kAlong.stride; ++x) {
        const Index pixel = sizes_.input_pixel(
            strip_.image, kDown.first_read(top_) + Index(first + number / kLineChunks),
            kAlong.first_read<Index>(left_ + number % kLineChunks) + x);
        image_.compute(0, op::max<Index>(pixel, 0), 0, loaded.values[i][x]);
        CUPOLA_UNROLL for (f32& value : loaded.values[i][x]) value = pixel < 0 ? 0 : value;
      }
    }
    return loaded;
  }

  template <int kLines, int kTeam>
  CUPOLA_DEVICE void store_lines(const Loaded<kLines, kTeam>& loaded, u32 first) const {
    CUPOLA_UNROLL for (int i = 0; i < loaded.kCount; ++i) {
      const u32 number = i * kTeam + threadIdx.x % kTeam;
      if (number >= kLines * kLineChunks) break;
      auto* line = reinterpret_cast<T*>(&shared_.lines[(first + number / kLineChunks) % kRing]);
      CUPOLA_UNROLL for (int copy = 0; copy < kCopies; ++copy) {
        f32 values[kChunk];
        CUPOLA_UNROLL for (int e = 0; e < kChunk; ++e) {
          // What lies past the window has zero weights, but may be infinite.
          const bool is_kept = copy * kAlong.stride + e / kChannels < kAlong.taps;
          values[e] = is_kept ? loaded.values[i][e / kChannels][e % kChannels] : 0;
        }
        const u32 pixel = number % kLineChunks - copy;
        const u32 swizzled = pixel * kCopies + (copy ^ pixel * kCopies / kStepChunks % kCopies);
        if (pixel < Config::kPixels) store_run(line + swizzled * kChunk, values);
      }
    }
    fence_async_proxy();
  }

  CUPOLA_DEVICE void multiply(Sums& sums, u32 line, int half) {
    start_wgmmas(sums, [&] {
      CUPOLA_UNROLL for (int tap = 0; tap < kDown.taps; ++tap) {
        const u64 windows = describe_matrix<kCopies * kChunkBytes>(
            shared_address(&shared_.lines[(line * kDown.stride + tap) % kRing]));
        CUPOLA_UNROLL for (int step = 0; step < kLineSteps; ++step) {
          const u64 right = windows + half * kHalf * kCopies + 2 * step;
          tap + step == 0 ? Config::first_wgmma(sums, weights_[0], right)
                          : Config::wgmma(sums, weights_[tap * kLineSteps + step], right);
        }
      }
    });
  }

  /// Computes a line of the convolution, and pools it with those above.
  template <bool kIsEven>
  CUPOLA_DEVICE void take(u32 line, const Activation& activation) {
    const auto activated = [&](const Sums& sums) {
      return [&](int i) {
        f32 pair[2];
        CUPOLA_UNROLL for (int e = 0; e < 2; ++e) pair[e] =
            sums[i / 2].at[e][i % 2] + activation.start(e);
        activate(activation, pair);
        return narrow_pair<T>(pair[0], pair[1]);
      };
    };
    if (op::wrapping(top_ + Index(line)) < sizes_.height) {
      Sums first, second;
      multiply(first, line, 0), multiply(second, line, 1);
      wait_for_wgmmas<1>(first);
      pool_down<kIsEven>(0, activated(first));
      wait_for_wgmmas<0>(second);
      pool_down<kIsEven>(1, activated(second));
    } else {
      CUPOLA_UNROLL for (int half = 0; half < 2; ++half)
          pool_down<kIsEven>(half, [](int) { return stem::kLeast<T>; });
    }
    meet();
  }

  /// value(i) gives this lane's pair of channels of its pixel number i in one half of a line.
  template <bool kIsEven, class Function>
  CUPOLA_DEVICE void pool_down(int half, Function value) {
    constexpr bool kEndsWindows = kIsEven == (kPoolDown.taps == 3);
    CUPOLA_UNROLL for (int i = 0; i < 2 * kAccumulators; ++i) {
      const u32 own = value(i), most = stem::larger_elements<T>(most_[half][i], own);
      auto& pixel = shared_.maxima[half * kHalf + i / 2 * kMmaColumns + fragment_column() + i % 2];
      if constexpr (kEndsWindows) reinterpret_cast<u32*>(pixel)[threadIdx.x / 4] = most;
      most_[half][i] = kIsEven ? own : most;
    }
  }

  /// Takes the maxima along the strip's line `y`, and stores them.
  CUPOLA_DEVICE void pool(u32 y) const {
    static_assert(Epilogue::kWidth == kChunk);
    constexpr int kRuns = kColumns / kChunk;
    const Index column = column_ + threadIdx.x % kRuns * kChunk;
    if (column >= Config::kResultColumns) return;
    const Index first_row = (strip_.image * pooled_height_ + strip_.y + y) * pooled_width_;
    CUPOLA_UNROLL for (int first = 0; first < Config::kStripWidth;
                       first += kWarpgroupThreads / kRuns) {
      const u32 own = first + threadIdx.x % kWarpgroupThreads / kRuns;
      const Index x = strip_.x + own;
      const bool is_inside = (own < Config::kStripWidth) & (x < pooled_width_);
      EpilogueRun<Index, Epilogue> epilogue;
      epilogue.load(epilogue_, {0, first_row + x, quotient<Index>(column, kChunk), is_inside});
      // A tap outside the image repeats the nearest, which is in the window too.
      const auto tap_at = [&](int tap) {
        const Index wanted = kPoolAlong.first_read(is_inside ? x : strip_.x) + tap;
        const Index pixel = wanted < 0 ? 0 : op::min(wanted, sizes_.width - 1);
        return reinterpret_cast<const Chunk*>(shared_.maxima[pixel - left_])[threadIdx.x % kRuns];
      };
      Chunk most = tap_at(0);
      CUPOLA_UNROLL for (int tap = 1; tap < kPoolAlong.taps; ++tap) {
        const Chunk next = tap_at(tap);
        CUPOLA_UNROLL for (int i = 0; i < 4; ++i) most.at[i] =
            stem::larger_elements<T>(most.at[i], next.at[i]);
      }
      f32 values[kChunk];
      load_widened(values, reinterpret_cast<const T*>(&most), true);
      epilogue.finish(values);
    }
  }

  typename Config::Shared& shared_;
  const ImageSizes<Index> sizes_;
  const Index pooled_height_, pooled_width_;
  const Image& image_;
  const Epilogue& epilogue_;
  const u32 column_;
  const Pixels<Index, Config::kStripHeight, Config::kStripWidth> strip_;
  const Index top_, left_;  ///< Of the strip, in the convolution's result.
  const u32 height_;        ///< Of the strip, in the pool's.
  FragmentA weights_[kSteps];
  u32 most_[2][2 * kAccumulators] = {};  ///< For each of this lane's pixels, in the lines so far.
};

}  // namespace swept_stem
