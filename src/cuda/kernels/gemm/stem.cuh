#pragma once

// A convolution on so few channels that a pixel is one chunk or less: a network's first layer.
//
// A block reads its patch once, through a printed functor, so straight from the caller's tensor in
// whatever layout and dtype that has. With the channels side by side, a line of a window is
// adjacent bytes, and the windows of adjacent outputs are overlapping rows for ldmatrix.

#include "core/pdl.cuh"
#include "gemm/stem_output.cuh"

namespace stem {

/// The tile is 16 pixels wide. A warp takes kLines lines of it, and all kColumns output channels.
/// `image` computes the kChannels values of a pixel, which include padding.
template <class Config, class Output, class Image>
CUPOLA_DEVICE void run(u32 index, ImageSizes<typename Config::Index> sizes, const Image& image,
                       const void* filter, const typename Output::Arguments& arguments,
                       Trigger trigger) {
  using Atom = typename Config::Atom;
  using T = typename Config::Element;
  using Index = typename Config::Index;
  constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  constexpr int kThreads = Config::kThreads, kColumns = Config::kColumns;
  constexpr int kChannels = Config::kChannels, kTileHeight = Config::kTileHeight;
  constexpr int kLineDepth = kAlong.taps * kChannels;
  constexpr int kLineSteps = (kLineDepth + Atom::kDepth - 1) / Atom::kDepth;
  constexpr int kHeight = kDown.reach(kTileHeight), kWidth = kAlong.reach(kMmaRows);

  static_assert(kAlong.dilation == 1 && kAlong.stride * kChannels % kChunkElements<T> == 0);

  auto& shared = dynamic_shared<typename Config::Shared>();
  constexpr int kPitch = sizeof(shared.patch[0]) / sizeof(T);

  constexpr int kSlices = (Config::kResultColumns + kColumns - 1) / kColumns;
  const u32 slice = index % kSlices, line = uniform_number() * Config::kLines;
  const u32 lane = threadIdx.x % 32;
  const auto tile = Output::tile_at(arguments, sizes, index / kSlices);
  copy_array<kThreads>(shared.filter,
                       static_cast<const u8*>(filter) + slice * sizeof(shared.filter));
  commit_copies();
  WarpSums<Config> sums{int(line * kMmaRows), 0, 0};
  Output output(arguments, sizes, index / kSlices, slice * kColumns, sums, shared);
  wait_for_previous_kernel();
  trigger.reach(Trigger::kAfterWait);

  // With no branch, and the stores after them, all a thread's loads go out together.
  constexpr int kPixelsEach = (kHeight * kWidth + kThreads - 1) / kThreads;
  Wide<T> values[kPixelsEach][kChannels];
  CUPOLA_UNROLL for (int i = 0; i < kPixelsEach; ++i) {
    const u32 number = i * kThreads + threadIdx.x;
    const Index pixel = sizes.input_pixel(tile.image, kDown.first_read(tile.y) + number / kWidth,
                                          kAlong.first_read(tile.x) + number % kWidth);
    image.compute(0, op::max<Index>(pixel, 0), 0, values[i]);
    CUPOLA_UNROLL for (auto& value : values[i]) value = pixel < 0 ? 0 : value;
  }
  output.load();
  CUPOLA_UNROLL for (int i = 0; i < kPixelsEach; ++i) {
    const u32 number = i * kThreads + threadIdx.x;
    if (number < kHeight * kWidth) {
      store_run(&shared.patch[number / kWidth][number % kWidth * kChannels], values[i]);
    }
  }
  wait_for_copies();
  __syncthreads();
  trigger.reach(Trigger::kAfterLoad);

  const T* const corner = &shared.patch[line * kDown.stride][lane % 16 * kAlong.stride * kChannels +
                                                             lane / 16 * kChunkElements<T>];
  CUPOLA_UNROLL for (int tap = 0; tap < kDown.taps; ++tap) {
    CUPOLA_UNROLL for (int step = 0; step < kLineSteps; ++step) {
      const auto left = [&](int i) {
        const int down = i * kDown.stride + tap * kDown.dilation;
        Matrices x = load_matrices(shared_address(corner + down * kPitch + step * Atom::kDepth));
        // What lies past the window has zero weights, but may be infinite or never written.
        CUPOLA_UNROLL for (int m = 0; m < 4; ++m) {
          const int first = step * Atom::kDepth + m / 2 * kChunkElements<T>;
          const int own = first + lane % 4 * (kChunkElements<T> / 4);
          if (first + kChunkElements<T> > kLineDepth && own >= kLineDepth) x.at[m] = 0;
        }
        return as_a(to_operands<Atom>(x));
      };
      sums.multiply(left, [&](int j) { return shared.filter[j][tap][step].template load<Atom>(); });
    }
  }
  trigger.reach(Trigger::kAfterMath);
  output.finish(sums);
}

}  // namespace stem
