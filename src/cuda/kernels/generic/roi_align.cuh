#pragma once

// The mean of bilinear samples in each bin of each region. A thread takes a run of one bin's
// channels, so a warp reads whole pixels. Of a planar image, a warp takes one channel of many bins.

#include "core/pdl.cuh"

/// Where one bin's samples lie along one axis of `size` pixels. `Fixed` is their number, or else 0.
template <class F, int Fixed>
struct Samples {
  F start, bin;
  i64 size;
  F count = Fixed > 0 ? F(Fixed) : ceil(bin);

  /// Calls `visit(pixel, weight)` for the two taps of each sample that is inside the image.
  template <class Visit>
  CUPOLA_DEVICE void for_each_tap(Visit visit) const {
    // However large a bin is, its samples are at least half a pixel apart, so few are inside.
    const F skipped = Fixed > 0 ? F(0) : fmax(F(0), floor((-1 - start) / (bin / count)) - 1);
    const i64 most = Fixed > 0 ? Fixed : 2 * size + 8;
    for (i64 i = 0; i < most && size > 0 && skipped + F(i) < count; ++i) {
      F at = start + (skipped + F(i) + F(0.5)) * bin / count;
      if (at < -1 || at > F(size)) continue;
      at = at < 0 ? F(0) : at > F(size - 1) ? F(size - 1) : at;  // A NaN stays.
      const i64 low = at > 0 ? min(i64(at), size - 1) : 0;
      visit(low, 1 - (at - F(low)));
      visit(min(low + 1, size - 1), at - F(low));
    }
  }
};

struct RoiShape {
  i64 images, height, width, channels, regions, rows, columns;
  i64 image_stride, y_stride, x_stride, channel_stride;
};

/// `Width` divides the channels, and is 1 if `Planar`.
template <int Width, int Fixed, bool Planar, class T>
CUPOLA_DEVICE void roi_align(const T* x, const i64* images, const Wide<T>* grids, T* to,
                             RoiShape shape) {
  using F = Wide<T>;
  const i64 number = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * Width;
  const i64 bins = shape.rows * shape.columns, region = number / (bins * shape.channels);
  const i64 bin = (Planar ? number : number / shape.channels) % bins;
  const i64 channel = (Planar ? number / bins : number) % shape.channels;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (region >= shape.regions) return;

  const F* grid = grids + region * 4;
  const i64 image = images[region], row = bin / shape.columns;
  const Samples<F, Fixed> down{grid[0] + F(row) * grid[2], grid[2], shape.height};
  const Samples<F, Fixed> across{grid[1] + F(bin % shape.columns) * grid[3], grid[3], shape.width};
  const bool exists = 0 <= image && image < shape.images;
  F sums[Width] = {};
  if (exists) {
    x += image * shape.image_stride + channel * shape.channel_stride;
    down.for_each_tap([&](i64 y, F y_weight) {
      across.for_each_tap([&](i64 column, F weight) {
        const Run<T, Width> pixel =
            load_run<Width>(x + y * shape.y_stride + column * shape.x_stride);
#pragma unroll
        for (int i = 0; i < Width; ++i) sums[i] += y_weight * weight * widen(pixel.at[i]);
      });
    });
  }
  const F count = down.count * across.count;
#pragma unroll
  for (F& sum : sums)
    sum = !exists ? F(__uint_as_float(0x7fc00000)) : count < 1 ? sum : sum / count;
  store_run<Width>(to + (region * bins + bin) * shape.channels + channel, sums);
}
