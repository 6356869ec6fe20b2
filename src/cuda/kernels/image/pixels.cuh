#pragma once

// Kernels on images of up to three dimensions, whatever their layout. They reach memory only
// through the functors that jit/pixels.h prints:
//
//   Input    read(pixel, is_inside, values)   touches nothing unless `is_inside`, and if it
//                                             kOnlyLoads, gives zeros in that case
//   Output   load(pixel)                      fetches the other operands of the work that follows
//            store(pixel, sums)               does that work, and stores its results
//
// Each moves a run of kWidth elements from `pixel` on: along the channels if kAlongChannels, and
// otherwise along x. kWidth divides the size of that axis, and a run starts at a multiple of it.

#include "core/pdl.cuh"
#include "core/scalar.cuh"

/// The coordinates of an element, or the sizes of a tensor. An axis that it lacks has size 1.
template <class Index>
struct Pixel {
  Index image, z, y, x, channel;
};

template <class Index>
CUPOLA_DEVICE bool is_within(Index position, Index size) {
  return op::wrapping(position) < op::wrapping(size);
}

/// Removes the lowest digit of a number.
template <class Index>
CUPOLA_DEVICE Index take_digit(Index& number, Index base) {
  const Index digit = residue(number, base);
  number = quotient(number, base);
  return digit;
}

/// One run, or `fill` if it is not inside.
template <class Input, class Index, class Sum>
CUPOLA_DEVICE void read_or(Sum fill, const Input& input, const Pixel<Index>& pixel, bool is_inside,
                           Sum* values) {
  input.read(pixel, is_inside, values);
  if (Input::kOnlyLoads && fill == 0) return;
  CUPOLA_UNROLL for (int i = 0; i < Input::kWidth; ++i) values[i] = is_inside ? values[i] : fill;
}

/// A thread's share of a result: kRows by kColumns pixels, kRowStep and kColumnStep apart, and
/// kChannels adjacent channels of each. kTeam neighbouring threads take the same pixels, and
/// between them a slab of the channels.
template <class Config>
struct ThreadTile {
  using Index = typename Config::Index;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kChannels = Config::kChannels, kTeam = Config::kTeam;

  const Pixel<Index> sizes;
  Pixel<Index> first;
  Index member, slab;

  CUPOLA_DEVICE explicit ThreadTile(const Pixel<Index>& result) : sizes(result) {
    Index number = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    member = take_digit<Index>(number, kTeam);
    first.x = take_corner<kColumns, Config::kColumnStep>(number, sizes.x);
    first.y = take_corner<kRows, Config::kRowStep>(number, sizes.y);
    first.z = take_digit(number, sizes.z);
    slab = take_digit<Index>(number, (sizes.channel - 1) / (kTeam * kChannels) + 1);
    first.channel = (slab * kTeam + member) * kChannels;
    first.image = number;
  }

  CUPOLA_DEVICE bool exists() const {
    return (first.image < sizes.image) & (first.y < sizes.y) & (first.x < sizes.x) &
           (first.channel < sizes.channel);
  }

  /// Stores each `result(row, column, channel)`. All loads come first, so that they overlap.
  template <class Output, class Result>
  CUPOLA_DEVICE void store(const Output& output, const Result& result) const {
    constexpr int kAlong = Output::kAlongChannels ? 1 : Output::kWidth;
    constexpr int kAcross = Output::kWidth / kAlong;
    Output runs[kRows][kColumns][kChannels];
    const auto for_each_run = [&](auto visit) {
      CUPOLA_UNROLL for (int row = 0; row < kRows; ++row) {
        CUPOLA_UNROLL for (int column = 0; column < kColumns; column += kAlong) {
          CUPOLA_UNROLL for (int channel = 0; channel < kChannels; channel += kAcross) {
            const Pixel<Index> at{first.image, first.z, first.y + row * Config::kRowStep,
                                  first.x + column * Config::kColumnStep, first.channel + channel};
            visit(runs[row][column][channel], at, row, column, channel);
          }
        }
      }
    };
    for_each_run([&](Output& run, Pixel<Index> at, int, int, int) {
      at.y = op::min<Index>(at.y, sizes.y - 1);
      at.x = op::min<Index>(at.x, sizes.x - kAlong);
      run = output;
      run.load(at);
    });
    for_each_run([&](const Output& run, const Pixel<Index>& at, int row, int column, int channel) {
      decltype(result(0, 0, 0)) values[Output::kWidth];
      CUPOLA_UNROLL for (int i = 0; i < Output::kWidth; ++i) values[i] =
          result(row, column + i % kAlong, channel + i / kAlong);
      if ((at.y < sizes.y) & (at.x < sizes.x)) run.store(at, values);
    });
  }

 private:
  /// Along one axis, kStep tiles interleave.
  template <int kCount, int kStep>
  static CUPOLA_DEVICE Index take_corner(Index& number, Index size) {
    const Index phase = take_digit<Index>(number, kStep);
    return take_digit<Index>(number, (size - 1) / (kCount * kStep) + 1) * kCount * kStep + phase;
  }
};
