#pragma once

// A `resample` in which each axis's taps depend only on the result's place along that axis, as in
// resizing. A block takes kLines lines of the result, each of one channel. It first blends whole
// lines of the input into shared memory, and then resamples those along x. So the taps of the axes
// add up, where they would otherwise multiply.

#include "core/copy.cuh"
#include "image/resample.cuh"

namespace resample {

template <class Config, class Taps>
class Lines {
  using Index = typename Config::Index;
  using Sum = Wide<typename Config::Element>;
  static constexpr int kLines = Config::kLines, kThreads = Config::kThreads;
  /// The last element of a line in shared memory is a zero, which taps outside the image read.
  static constexpr int kZero = Config::kPitch - 1;

 public:
  CUPOLA_DEVICE Lines(const Sizes<Index>& sizes, const Taps& axes)
      : sizes_(sizes), axes_(axes), shared_(dynamic_shared<typename Config::Shared>()) {}

  /// A thread blends kEach runs of a line, which lie a team apart.
  template <class Input>
  CUPOLA_DEVICE void blend(const Input& input) {
    constexpr int kEach = Config::kEach, kWidth = Input::kWidth;
    const int team = op::max<int>(sizes_.input.x - 1, 0) / (kEach * kWidth) + 1;
    for (int item = threadIdx.x; item < kLines * team; item += kThreads) {
      const int line = quotient(item, team), first = residue(item, team) * kWidth;
      const Pixel<Index> start = start_of(line);
      Sum sums[kEach][kWidth] = {};
#pragma unroll(Config::kDeepUnrolled)
      for (Index deep_tap = 0; deep_tap < sizes_.deep_taps; ++deep_tap) {
        Tap<Index, Sum> z, y;
        axes_.deep.look_up(start, deep_tap, sizes_.input.z, &z);
#pragma unroll(Config::kDownUnrolled)
        for (Index down_tap = 0; down_tap < sizes_.down_taps; ++down_tap) {
          axes_.down.look_up(start, down_tap, sizes_.input.y, &y);
          const bool is_inside = (z.position | y.position) >= 0;
          const Sum weight = is_inside ? z.weight * y.weight : 0;
          CUPOLA_UNROLL for (int each = 0; each < kEach; ++each) {
            const Pixel<Index> at{start.image, z.position, y.position, first + each * team * kWidth,
                                  start.channel};
            Sum run[kWidth];
            read_or(Sum(0), input, at, is_inside & (at.x < sizes_.input.x), run);
            CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) sums[each][i] += weight * run[i];
          }
        }
      }
      CUPOLA_UNROLL for (int each = 0; each < kEach; ++each) {
        const int x = first + each * team * kWidth;
        if (x < sizes_.input.x) store_run(&shared_.lines[line][x], sums[each]);
      }
      if (first == 0) shared_.lines[line][kZero] = 0;
    }
  }

  /// A thread takes the same run of kShare lines, which share its taps.
  template <class Output>
  CUPOLA_DEVICE void finish(const Output& output) const {
    constexpr int kShare = Config::kShare, kWidth = Output::kWidth;
    const Index runs = sizes_.result.x / kWidth;
    for (Index item = threadIdx.x; item < kLines / kShare * runs; item += kThreads) {
      const int first = quotient(item, runs) * kShare;
      const Index x = residue(item, runs) * kWidth;
      Sum sums[kShare][kWidth] = {};
#pragma unroll(Config::kAlongUnrolled)
      for (Index tap = 0; tap < sizes_.along_taps; ++tap) {
        Tap<Index, Sum> taps[kWidth];
        axes_.along.look_up(Pixel<Index>{.x = x}, tap, sizes_.input.x, taps);
        CUPOLA_UNROLL for (int i = 0; i < kWidth; ++i) {
          const int from = taps[i].position < 0 ? kZero : taps[i].position;
          CUPOLA_UNROLL for (int line = 0; line < kShare; ++line) sums[line][i] +=
              taps[i].weight * shared_.lines[first + line][from];
        }
      }
      Output results[kShare];
      Pixel<Index> places[kShare];
      CUPOLA_UNROLL for (int line = 0; line < kShare; ++line) {
        places[line] = start_of(first + line), places[line].x = x;
        results[line] = output, results[line].load(places[line]);
      }
      CUPOLA_UNROLL for (int line = 0; line < kShare; ++line) {
        if (number_of(first + line) < count()) results[line].store(places[line], sums[line]);
      }
    }
  }

 private:
  CUPOLA_DEVICE Index count() const {
    const Pixel<Index>& result = sizes_.result;
    return result.image * result.channel * result.z * result.y;
  }
  static CUPOLA_DEVICE Index number_of(int line) { return Index(blockIdx.x) * kLines + line; }

  /// The last block's spare lines repeat the result's last.
  CUPOLA_DEVICE Pixel<Index> start_of(int line) const {
    Index number = op::min<Index>(number_of(line), count() - 1);
    const Index y = take_digit(number, sizes_.result.y), z = take_digit(number, sizes_.result.z);
    const Index channel = take_digit(number, sizes_.result.channel);
    return {number, z, y, 0, channel};
  }

  const Sizes<Index>& sizes_;
  const Taps& axes_;
  typename Config::Shared& shared_;
};

template <class Config, class Input, class Taps, class Output>
CUPOLA_DEVICE void separable(const Sizes<typename Config::Index>& sizes, const Input& input,
                             const Taps& axes, const Output& output) {
  Lines<Config, Taps> lines(sizes, axes);
  wait_for_previous_kernel();
  let_next_kernel_start();
  lines.blend(input);
  __syncthreads();
  lines.finish(output);
}

}  // namespace resample
