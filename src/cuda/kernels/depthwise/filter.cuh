#pragma once

// Expanding and filtering a patch, all in registers.
//
// The expansion runs transposed, with the channels as mma's rows and the pixels as its columns.
// That leaves each lane kLanePixels adjacent pixels of two channels, and the four lanes of a quad
// span the patch. The filter is then plain multiply-adds on the accumulators, with a few shuffles a
// line. Eight-bit layers requantise the accumulators, and filter the bytes.

#include "depthwise/line.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"
#include "mma/tile.cuh"

namespace depthwise {

/// The patch in shared memory.
template <class Config>
struct Layout {
  static constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr int kLanePixels = Config::kLanePixels, kWidth = 4 * kLanePixels;
  static constexpr int kHeight = kDown.reach(Config::kTileHeight);
  static constexpr int kUsedWidth = kAlong.reach(Config::kTileWidth);
  static constexpr int kDepth = Config::kPatchDepth;
  static_assert(kUsedWidth <= kWidth && kLanePixels % 2 == 0 && kLanePixels % kAlong.stride == 0);

  using Shared = decltype(Config::Shared::patch);

  /// Where a pixel lies, such that the eight of one mma, two from each lane of a quad, are
  /// adjacent.
  static CUPOLA_DEVICE u32 slot(u32 y, u32 x) {
    return y * kWidth + x % kLanePixels / 2 * 8 + x / kLanePixels * 2 + x % 2;
  }
};

/// The expansion's are packed as A fragments, and the filter's as words [tap][16], for each 16
/// channels. Inner and Outer are the activations after the two, on pairs of channels.
template <class Inner, class Outer>
struct Weights {
  const void* expansion;
  const u32* filter;
  const u8* zero_point;  ///< What pads the filter's input, if Config::kHasZeroPoint.
  Inner inner;
  Outer outer;
};

/// With kQuantizes, Outer gives floats that are quantised as they are stored.
template <class Config>
using FilteredValue = Choose<Config::kQuantizes, f32, Wide<typename Config::Filtered>>;

/// kStrips warps share the tile's lines, and kGroups its channels: 16 at a time, in kRounds rounds.
template <class Config, class Inner, class Outer>
class Filter {
  using Atom = typename Config::Expansion::Atom;
  using Accumulator = typename Atom::Accumulator;
  using Line = Choose<is_float<typename Config::Expanded>, FloatLine<Config>, ByteLine<Config>>;
  using Sum = typename Line::Sum;
  using Index = typename Config::Index;
  using Patch = Layout<Config>;
  static constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr int kGroups = Config::kThreads / 32 / Config::kStrips;
  static constexpr int kRounds = Config::kSliceChannels / 16 / kGroups;
  static constexpr int kLines = Config::kTileHeight / Config::kStrips;
  static constexpr int kInputLines = kDown.reach(kLines), kBatch = Config::kBatch;
  static constexpr int kLanePixels = Config::kLanePixels, kOutputs = kLanePixels / kAlong.stride;
  static constexpr int kTaps = kDown.taps * Config::kLineTaps;
  static constexpr int kSteps = Config::kExpands ? Patch::kDepth / Atom::kDepth : 1;
  /// Padding that is fetched is zeros, which may be what the filter needs.
  static constexpr bool kPads = Config::kExpands || (Config::kHasZeroPoint && !Config::kCentred);

 public:
  using Shared = typename Config::Shared;

  /// This starts to fetch the weights, and may precede the wait for the previous kernel.
  template <class Tile>
  CUPOLA_DEVICE Filter(const Weights<Inner, Outer>& weights, Shared& shared, const Tile& tile,
                       const ImageSizes<Index>& sizes, u32 slice)
      : shared_(shared),
        zero_point_(Config::kHasZeroPoint ? *weights.zero_point : 0),
        group_(uniform_number() % kGroups),
        line_(uniform_number() / kGroups % Config::kStrips * kLines) {
    const u32 first = slice * kRounds * kGroups;
    CUPOLA_UNROLL for (int round = 0; round < kRounds; ++round) {
      const u32 sixteen = first + round * kGroups + group_;
      CUPOLA_UNROLL for (int step = 0; step < kSteps * Config::kExpands; ++step) {
        const auto* packed = static_cast<const Run<u32, 4>*>(weights.expansion);
        const auto [words] = packed[(sixteen * kSteps + step) * 32 + threadIdx.x % 32];
        expansion_[round][step] = as_a(to_operands<Atom>({words[0], words[1], words[2], words[3]}));
      }
      const int run = op::min<int>(sixteen * 8 + fragment_row(), Config::kChannels / 2 - 1);
      (inner_[round] = weights.inner).prefetch(0, 0, run);
      (outer_[round] = weights.outer).prefetch(0, 0, run);
    }
    copy_array<Config::kThreads>(shared.taps, weights.filter + first * kTaps * 16);

    const Index y = kDown.first_read(tile.y + line_);
    const Index x = kAlong.first_read(tile.x) + Index(threadIdx.x % 4 * kLanePixels);
    lines_inside_ = inside<kInputLines>(y, sizes.input_height);
    pixels_inside_ = inside<kLanePixels>(x, sizes.input_width);
  }

  /// Calls output.put(y, x, channel, pair) for each pixel of the tile and each pair of channels.
  template <class Output>
  CUPOLA_DEVICE void run(const Output& output) {
    CUPOLA_UNROLL for (int round = 0; round < kRounds; ++round) {
      const u32 sixteen = round * kGroups + group_, channel = sixteen * 16 + 2 * fragment_row();
      Run<Sum, 2> taps[kTaps];
      CUPOLA_UNROLL for (int i = 0; i < kTaps; ++i) taps[i] =
          load_run<2>(&shared_.taps[sixteen][i][2 * fragment_row()]);

      Accumulator expanded[kBatch * kLanePixels / 2 + 1];
      Sum sums[kLines][kOutputs][2];
      CUPOLA_UNROLL for (int y = 0; y < kInputLines; ++y) {
        Line line(zero_point_);
        if constexpr (Config::kExpands) {
          if (y % kBatch == 0) expand(round, y, expanded);
          activate(round, y, &expanded[y % kBatch * kLanePixels / 2], line);
        } else {
          read(y, channel, line);
        }
        line.borrow();
        // The line goes into each output line that reads it, and completes the topmost.
        CUPOLA_UNROLL for (int out = 0; out < kLines; ++out) {
          const int offset = y - out * kDown.stride, tap = offset / kDown.dilation;
          if (offset < 0 || offset % kDown.dilation != 0 || tap >= kDown.taps) continue;
          CUPOLA_UNROLL for (int x = 0; x < kOutputs; ++x) {
            Sum(&sum)[2] = sums[out][x];
            if (tap == 0) sum[0] = outer_[round].start(0), sum[1] = outer_[round].start(1);
            line.filter(x, &taps[tap * Config::kLineTaps], sum);
            if (tap < kDown.taps - 1) continue;
            FilteredValue<Config> filtered[2];
            outer_[round].finish(0, 0, 0, sum, nullptr, filtered);
            const u32 own = threadIdx.x % 4 * kOutputs + x;
            if (own < Config::kTileWidth) output.put(line_ + out, own, channel, filtered);
          }
        }
      }
    }
  }

 private:
  /// Bit i says whether `first` + i lies in [0, size).
  template <int kCount>
  static CUPOLA_DEVICE u32 inside(Index first, Index size) {
    static_assert(kCount <= 32);
    u32 bits = 0;
    CUPOLA_UNROLL for (int i = 0; i < kCount; ++i) bits |=
        u32((first + i >= 0) & (first + i < size)) << i;
    return bits;
  }

  /// Expands kBatch lines together, so that their chains of mma overlap.
  CUPOLA_DEVICE void expand(int round, int y, Accumulator* expanded) const {
    const int eights = op::min(kBatch, kInputLines - y) * kLanePixels / 2;
    const Sum low = inner_[round].start(0), high = inner_[round].start(1);
    CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step) {
      CUPOLA_UNROLL for (int i = 0; i < kBatch * kLanePixels / 2; i += 2) {
        if (i >= eights) break;
        const FragmentPair pixels = shared_.patch.load_b(
            (line_ * kDown.stride + y) * Patch::kWidth + 8 * i, step * Atom::kDepth);
        CUPOLA_UNROLL for (int j = 0; j < 2; ++j) {
          if (step == 0) expanded[i + j] = {low, low, high, high};
          if (i + j < eights) Atom::mma(&expanded[i + j], expansion_[round][step], pixels.at[j]);
        }
      }
    }
  }

  /// It is the activations that are padded. Config says where that can happen at all.
  CUPOLA_DEVICE bool is_padding(int y, int x) const {
    return kPads && (Config::kPaddedLines >> y & 1 && !(lines_inside_ >> y & 1)) |
                        (Config::kPaddedPixels >> x & 1 && !(pixels_inside_ >> x & 1));
  }

  CUPOLA_DEVICE void activate(int round, int y, const Accumulator* expanded, Line& line) {
    CUPOLA_UNROLL for (int x = 0; x < kLanePixels; ++x) {
      const Sum sums[2] = {expanded[x / 2].at[0][x % 2], expanded[x / 2].at[1][x % 2]};
      f32 pair[2];
      inner_[round].finish(0, 0, 0, sums, nullptr, pair);
      line.set(x, pair, is_padding(y, x));
    }
  }

  CUPOLA_DEVICE void read(int y, u32 channel, Line& line) const {
    const u32 first = line_ * kDown.stride * Patch::kWidth + fragment_column();
    CUPOLA_UNROLL for (int x = 0; x < kLanePixels; ++x)
        line.read(x, &shared_.patch.at[first + Patch::slot(y, x)][channel], is_padding(y, x));
  }

  Shared& shared_;
  const u8 zero_point_;
  const u32 group_, line_;
  u32 lines_inside_, pixels_inside_;
  FragmentA expansion_[kRounds][kSteps];
  Inner inner_[kRounds];
  Outer outer_[kRounds];
};

}  // namespace depthwise
