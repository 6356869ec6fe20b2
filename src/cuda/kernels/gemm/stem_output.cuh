#pragma once

// What becomes of the sums of gemm/stem.cuh. An Output says which tile of the convolution a block
// computes.

#include "core/window.cuh"
#include "mma/direct_store.cuh"

namespace stem {

template <class Config>
using WarpSums = Accumulators<typename Config::Atom, Config::kLines * kMmaRows, Config::kColumns>;

/// Stores them through an epilogue.
template <class Config, class Epilogue>
class Store {
  using Index = typename Config::Index;
  using Tile = Pixels<Index, Config::kTileHeight, kMmaRows>;
  using Results = DirectStore<Config, Epilogue, Tile, WarpSums<Config>>;

 public:
  using Arguments = Epilogue;
  using Shared = typename Config::Shared;

  static CUPOLA_DEVICE Tile tile_at(const Epilogue&, const ImageSizes<Index>& sizes, u32 number) {
    return {sizes.height, sizes.width, number};
  }

  CUPOLA_DEVICE Store(const Epilogue& epilogue, const ImageSizes<Index>& sizes, u32 number,
                      Index column, WarpSums<Config>& sums, Shared& shared)
      : results_(epilogue, {tile_at(epilogue, sizes, number), 0, column, Config::kResultColumns, 0},
                 sums, shared) {}

  CUPOLA_DEVICE void load() { results_.load(); }
  CUPOLA_DEVICE void finish(WarpSums<Config>& sums) { results_.finish(sums); }

 private:
  Results results_;
};

/// A word of the least value of type T.
template <class T>
constexpr u32 kLeast = is_same<T, f16>    ? 0xfc00fc00
                       : is_same<T, bf16> ? 0xff80ff80
                       : is_same<T, i8>   ? 0x80808080
                       : is_same<T, u8>   ? 0
                                          : 0xff800000;

/// The larger of each two elements of type T that the words hold, or NaN if either is.
template <class T>
CUPOLA_DEVICE u32 larger_elements(u32 a, u32 b) {
  if constexpr (is_half<T> && CUPOLA_CAPABILITY < 80) {
    const auto larger = [&](int shift) {
      return op::max(widen(T{u16(a >> shift)}), widen(T{u16(b >> shift)}));
    };
    a = narrow_pair<T>(larger(0), larger(16));
  } else if constexpr (is_same<T, f16>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (is_same<T, bf16>) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (sizeof(T) == 1) {
    a = is_same<T, u8> ? __vmaxu4(a, b) : __vmaxs4(a, b);
  } else {
    a = __float_as_uint(op::max(__uint_as_float(a), __uint_as_float(b)));
  }
  return a;
}

/// Activates them into values of type T, and stores the maxima of the windows kPoolDown by
/// kPoolAlong through an epilogue. Tiles overlap where the windows do.
template <class Config, class T, class Activation, class Epilogue>
class Pool {
  using Index = typename Config::Index;
  static constexpr Window kDown = Config::kPoolDown, kAlong = Config::kPoolAlong;
  static constexpr int kColumns = Config::kColumns, kRun = Epilogue::kWidth;
  static constexpr int kWords = kRun * sizeof(T) / 4;
  static constexpr int kWidth = (kMmaRows - kAlong.span()) / kAlong.stride + 1;
  using Pooled = Pixels<Index, (Config::kTileHeight - kDown.span()) / kDown.stride + 1, kWidth>;
  static_assert(sizeof(T) == sizeof(typename Config::Element) && kWords > 1);

 public:
  struct Arguments {
    Index height, width;  ///< Of the pool's result.
    Activation activation;
    Epilogue epilogue;
  };
  using Shared = typename Config::Shared;

  struct Tile {
    Index image, y, x;
  };

  static CUPOLA_DEVICE Tile tile_at(const Arguments& arguments, const ImageSizes<Index>&,
                                    u32 number) {
    const Pooled pooled(arguments.height, arguments.width, number);
    return {pooled.image, kDown.first_read(pooled.y), kAlong.first_read(pooled.x)};
  }

  CUPOLA_DEVICE Pool(const Arguments& arguments, const ImageSizes<Index>& sizes, u32 number,
                     Index column, WarpSums<Config>& sums, Shared& shared)
      : pooled_(arguments.height, arguments.width, number),
        arguments_(arguments),
        sizes_(sizes),
        column_(column),
        shared_(shared) {
    CUPOLA_UNROLL for (int j = 0; j < kColumns / kMmaColumns; ++j) {
      const Activation own = activation(sums, j);
      const typename WarpSums<Config>::Sum even = own.start(0), odd = own.start(1);
      CUPOLA_UNROLL for (auto& line : sums.at) line[j] = {even, odd, even, odd};
    }
  }

  CUPOLA_DEVICE void load() {}

  CUPOLA_DEVICE void finish(WarpSums<Config>& sums) {
    CUPOLA_UNROLL for (int j = 0; j < kColumns / kMmaColumns; ++j) {
      Activation own = activation(sums, j);
      CUPOLA_UNROLL for (auto& line : sums.at) activate(own, line[j].at[0]),
          activate(own, line[j].at[1]);
    }

    __syncthreads();  // The factors were here.
    CUPOLA_UNROLL for (int i = 0; i < 2 * Config::kLines; ++i) {
      auto& pixel = late(shared_).activated[sums.row_of(i) / kMmaRows][sums.row_of(i) % kMmaRows];
      CUPOLA_UNROLL for (int j = 0; j < kColumns / 16; ++j) {
        const auto [four] = sums.four(i, j);
        const Wide<T> values[] = {Wide<T>(four[0]), Wide<T>(four[1]), Wide<T>(four[2]),
                                  Wide<T>(four[3])};
        store_run(reinterpret_cast<T*>(pixel + sums.column_of(j)), values);
      }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < Pooled::kCount * kColumns / kRun; i += Config::kThreads)
      pool(i / (kColumns / kRun), i % (kColumns / kRun) * kRun);
  }

 private:
  /// For the pair of columns that this lane has in accumulator j.
  CUPOLA_DEVICE Activation activation(const Corner& corner, int j) const {
    Activation own = arguments_.activation;
    const Index column = column_ + corner.column_of(j / 2) + j % 2 * 2;
    own.prefetch(0, 0, quotient<Index>(op::min<Index>(column, Config::kResultColumns - 2), 2));
    return own;
  }

  CUPOLA_DEVICE void pool(u32 pixel, u32 column) const {
    const Index row = pooled_.row_of(pixel), run = quotient<Index>(column_ + column, kRun);
    if (row < 0 || column_ + column >= Config::kResultColumns) return;
    EpilogueRun<Index, Epilogue> epilogue;
    epilogue.load(arguments_.epilogue, {0, row, run, true});

    Run<u32, kWords> most;
    CUPOLA_UNROLL for (u32& word : most.at) word = kLeast<T>;
    CUPOLA_UNROLL for (int tap = 0; tap < kDown.taps * kAlong.taps; ++tap) {
      const int y = pixel / kWidth * kDown.stride + tap / kAlong.taps * kDown.dilation;
      const int x = pixel % kWidth * kAlong.stride + tap % kAlong.taps * kAlong.dilation;
      const Run<u32, kWords> next =
          load_run<kWords>(reinterpret_cast<const u32*>(&late(shared_).activated[y][x][column]));
      if (op::wrapping(kDown.first_read(pooled_.y) + y) < sizes_.height &&
          op::wrapping(kAlong.first_read(pooled_.x) + x) < sizes_.width) {
        CUPOLA_UNROLL for (int i = 0; i < kWords; ++i) most.at[i] =
            larger_elements<T>(most.at[i], next.at[i]);
      }
    }
    Wide<T> values[kRun];
    load_widened(values, reinterpret_cast<const T*>(&most), true);
    epilogue.finish(values);
  }

  const Pooled pooled_;
  const Arguments& arguments_;
  const ImageSizes<Index> sizes_;
  const Index column_;
  Shared& shared_;
};

}  // namespace stem
