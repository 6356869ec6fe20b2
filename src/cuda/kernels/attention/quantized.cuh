#pragma once

// What attention/mma.cuh does differently if its operands are eight-bit integers. Scores are then
// summed as integers. The values are widened to float16, which holds them exactly, on their way to
// shared memory. Config::Element is the queries' type, and Config also has:
//
//   Value                 the values' type
//   kQueryZero, kKeyZero, the zero points
//   kValueZero
//   kZerosProduct         the product of a query and a key that are all zeros
//   kLargestProduct       a bound on any
//   kValueScale           multiplies the result, as do Arguments::scales

#include "core/scalar.cuh"
#include "mma/tile.cuh"

namespace attention {

/// The products of a warp's queries and keys, which start at `top` and `left` of their tiles.
///
/// With zero points that is q k - kKeyZero sum(q) - kQueryZero sum(k) + kZerosProduct. Products
/// with ones give those sums in the accumulators' own layout.
template <class Config, int kDepth, int kRowTiles, int kKeyTiles>
CUPOLA_DEVICE void multiply_integers(const typename Config::Shared& shared, int top, int left,
                                     Accumulator (&products)[kRowTiles][kKeyTiles]) {
  using Atom = typename Config::Atom;
  using Sums = typename Atom::Accumulator;
  constexpr int kSteps = kDepth / Atom::kDepth;
  constexpr u32 kOnes = 0x01010101;
  // A small integer that is added to the bits of this float is added to its value. That spares a
  // conversion, which older GPUs do in the unit that the exponentials keep busy.
  constexpr f32 kOrigin = 0x1.8p23;
  constexpr bool kIsSmall = Config::kLargestProduct < 1 << 22;

  FragmentA queries[kRowTiles][kSteps];
  Sums starts[kRowTiles] = {};
  CUPOLA_UNROLL for (int m = 0; m < kRowTiles; ++m) {
    CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step) {
      queries[m][step] = shared.queries.load_a(top + m * kMmaRows, step * Atom::kDepth);
      if (Config::kKeyZero != 0) Atom::mma(&starts[m], queries[m][step], {kOnes, kOnes});
    }
    CUPOLA_UNROLL for (auto& pair : starts[m].at) {
      pair[0] = pair[1] = (kIsSmall ? __float_as_int(kOrigin) : 0) + Config::kZerosProduct -
                          Config::kKeyZero * pair[0];
    }
  }

  CUPOLA_UNROLL for (int n = 0; n < kKeyTiles; n += 2) {
    Sums sums[kRowTiles][2], totals[2] = {};
    CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step) {
      const FragmentPair keys = shared.keys.load_b(left + n * kMmaColumns, step * Atom::kDepth);
      CUPOLA_UNROLL for (int j = 0; j < 2; ++j) {
        if (Config::kQueryZero != 0)
          Atom::mma(&totals[j], {kOnes, kOnes, kOnes, kOnes}, keys.at[j]);
        CUPOLA_UNROLL for (int m = 0; m < kRowTiles; ++m) {
          if (step == 0) sums[m][j] = starts[m];
          Atom::mma(&sums[m][j], queries[m][step], keys.at[j]);
        }
      }
    }
    CUPOLA_UNROLL for (int i = 0; i < 8 * kRowTiles; ++i) {
      const int m = i / 8, j = i / 4 % 2, row = i / 2 % 2, column = i % 2;
      const i32 sum = sums[m][j].at[row][column] - Config::kQueryZero * totals[j].at[row][column];
      products[m][n + j].at[row][column] = kIsSmall ? __int_as_float(sum) - kOrigin : f32(sum);
    }
  }
}

/// As a Tile's Fetcher, for bytes that fill a tile of float16, less their zero point. They wait in
/// registers until they are landed.
template <class Config>
class WideningFetcher {
  using Values = decltype(Config::Shared::values);
  static constexpr int kRun = kChunkElements<f16>, kRuns = Config::kColumns / kRun;
  static constexpr int kStep = Config::kThreads / kRuns;
  static constexpr int kEach = (Config::kKeys + kStep - 1) / kStep;

 public:
  struct Started {
    Values* tile;
    Run<u32, 2> runs[kEach];

    CUPOLA_DEVICE void land() const {
      CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
        const auto [first, second] = runs[i].at;
        if (!exists(i)) break;
        *reinterpret_cast<Run<u32, 4>*>(&tile->at[row(i)][column()]) = {
            widen_pair(first, 0), widen_pair(first, 1), widen_pair(second, 0),
            widen_pair(second, 1)};
      }
    }
  };

  CUPOLA_DEVICE WideningFetcher(Values& tile, const void* matrix, i64 stride)
      : tile_(tile),
        from_(static_cast<const u8*>(matrix) + row(0) * stride + column()),
        stride_(stride) {}

  /// What lies outside the matrix is finite, but not zero.
  CUPOLA_DEVICE Started fetch(i64 offset, int rows, int columns) const {
    Started started{&tile_};
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
      const auto* run = reinterpret_cast<const Run<u32, 2>*>(from_ + offset + i * kStep * stride_);
      if (exists(i) && row(i) < rows && column() < columns) started.runs[i] = *run;
    }
    return started;
  }

 private:
  static CUPOLA_DEVICE int row(int i) { return threadIdx.x / kRuns + i * kStep; }
  static CUPOLA_DEVICE int column() { return threadIdx.x % kRuns * kRun; }
  static CUPOLA_DEVICE bool exists(int i) {
    return (Config::kThreads % kRuns == 0 || row(0) < kStep) &&
           ((i + 1) * kStep <= Config::kKeys || row(i) < Config::kKeys);
  }

  /// From 1024 on, the low byte of a float16 counts in ones.
  static CUPOLA_DEVICE u32 widen_pair(u32 bytes, int half) {
    constexpr u32 kShift = is_same<typename Config::Value, i8> ? 128 : 0;
    constexpr u32 kZero = 0x6400 + kShift + Config::kValueZero;
    u32 pair = __byte_perm(bytes ^ kShift * 0x01010101, 0x64, 0x4140 + half * 0x0202);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kZero * 0x10001));
    return pair;
  }

  Values& tile_;
  const u8* const from_;
  const i64 stride_;
};

/// Cuts two accumulators of weights down to the precision of float16, and returns what that leaves
/// out. A product with each part is then about as exact as one in float32.
template <class Atom>
CUPOLA_DEVICE FragmentA split_off_rest(Accumulator* weights) {
  Accumulator rest[2];
  CUPOLA_UNROLL for (int i = 0; i < 8; ++i) {
    f32& weight = weights[i / 4].at[i / 2 % 2][i % 2];
    const f32 kept = __uint_as_float(__float_as_uint(weight) & 0xffffe000);
    rest[i / 4].at[i / 2 % 2][i % 2] = weight - kept;
    weight = kept;
  }
  return to_fragment<Atom>(rest);
}

}  // namespace attention
