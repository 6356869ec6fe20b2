#pragma once

// A block's product of its weights and the hidden states, by tensor cores or by plain FMAs.
//
// The block's rows of the weights are each gate's kUnits in turn. Warps form a grid, kAlong of them
// along the depth. Each takes kTiles of 16 rows, and kSpans of four chunks along the depth. In a
// span, lane l has chunk l % 4 of rows l / 4 and l / 4 + 8. The hidden states are dealt out alike,
// so the order within a span does not matter, and weights are read as they lie.

#include "mma/atoms.cuh"
#include "recurrent/layer.cuh"

namespace recurrent {

using Chunk = Run<u32, 4>;

CUPOLA_DEVICE Chunk load_chunk(const void* from) { return *static_cast<const Chunk*>(from); }

/// A lane's weights for one tile and one span.
struct Slab {
  Chunk first, second;
};

/// The sums of a warp's tiles for kAtOnce rows of the batch.
template <class Config>
class TensorCoreSums {
  using Atom = typename Config::Atom;
  static constexpr int kTiles = Config::kTiles, kGroups = (Config::kAtOnce + 7) / 8;

 public:
  static CUPOLA_DEVICE Slab arrange(Chunk upper, Chunk lower) {
    const Matrices a = operands(upper), b = operands(lower);
    return {{a.at[0], b.at[0], a.at[1], b.at[1]}, {a.at[2], b.at[2], a.at[3], b.at[3]}};
  }

  /// `hidden(row)` is the lane's chunk of a row of the batch, and `weights(tile)` its slab.
  template <class Hidden, class Weights>
  CUPOLA_DEVICE void add(Hidden hidden, Weights weights) {
    FragmentPair states[kGroups];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      states[i] = as_pair(operands(hidden((8 * i + fragment_row()) % Config::kAtOnce)));
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Slab slab = weights(tile);
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        Atom::mma(&sums_[tile][i], as_a(words(slab.first)), states[i].at[0]);
        Atom::mma(&sums_[tile][i], as_a(words(slab.second)), states[i].at[1]);
      }
    }
  }

  /// Calls `store(row of the batch, row of the warp's weights, sum)` in one lane for each sum.
  template <class Store>
  CUPOLA_DEVICE void for_each(Store store) const {
#pragma unroll
    for (int i = 0; i < kTiles * kGroups * 4; ++i) {
      const int tile = i / 4 / kGroups, group = i / 4 % kGroups, half = i / 2 % 2;
      const int row = 8 * group + fragment_column() + i % 2;
      if (Config::kAtOnce % 8 == 0 || row < Config::kAtOnce) {
        store(row, 16 * tile + 8 * half + fragment_row(), sums_[tile][group].at[half][i % 2]);
      }
    }
  }

 private:
  static CUPOLA_DEVICE Matrices words(Chunk c) { return {c.at[0], c.at[1], c.at[2], c.at[3]}; }
  static CUPOLA_DEVICE Matrices operands(Chunk c) { return to_operands<Atom>(words(c)); }

  Accumulator sums_[kTiles][kGroups] = {};
};

/// The same for any dtype. A lane sums its own chunks, for every row of the batch.
template <class Config>
class PlainSums {
  using T = typename Config::Element;
  using F = Wide<T>;
  static constexpr int kTiles = Config::kTiles, kAtOnce = Config::kAtOnce;

 public:
  static CUPOLA_DEVICE Slab arrange(Chunk upper, Chunk lower) { return {upper, lower}; }

  template <class Hidden, class Weights>
  CUPOLA_DEVICE void add(Hidden hidden, Weights weights) {
    Chunk states[kAtOnce];
#pragma unroll
    for (int row = 0; row < kAtOnce; ++row) states[row] = hidden(row);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Slab slab = weights(tile);
#pragma unroll
      for (int j = 0; j < kChunkElements<T> * kAtOnce; ++j) {
        const int i = j / kAtOnce, row = j % kAtOnce;
        sums_[row][2 * tile] += element(slab.first, i) * element(states[row], i);
        sums_[row][2 * tile + 1] += element(slab.second, i) * element(states[row], i);
      }
    }
  }

  template <class Store>
  CUPOLA_DEVICE void for_each(Store store) const {
    // The first exchange halves the sums too: even lanes go on with a tile's upper rows.
    const bool is_odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < kTiles * kAtOnce; ++i) {
      const int tile = i / kAtOnce, row = i % kAtOnce;
      const F upper = sums_[row][2 * tile], lower = sums_[row][2 * tile + 1];
      F sum = (is_odd ? lower : upper) + __shfl_xor_sync(~0u, is_odd ? upper : lower, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % 4 < 2) store(row, 16 * tile + 8 * is_odd + fragment_row(), sum);
    }
  }

 private:
  static CUPOLA_DEVICE F element(const Chunk& chunk, int i) {
    if constexpr (is_half<T>) {
      return widen(T{u16(chunk.at[i / 2] >> i % 2 * 16)});
    } else if constexpr (is_same<T, f32>) {
      return __uint_as_float(chunk.at[i]);
    } else {
      return __hiloint2double(chunk.at[2 * i + 1], chunk.at[2 * i]);
    }
  }

  F sums_[kAtOnce][2 * kTiles] = {};
};

/// A thread's weights for its first kHeld spans stay in its registers, and those for the next
/// kStashed in shared memory. Any others come from memory at every step.
template <class Config>
class Product {
  using T = typename Config::Element;
  using Shared = typename Config::Shared;
  using Sums = Choose<Config::kUsesTensorCores, TensorCoreSums<Config>, PlainSums<Config>>;
  static constexpr int kTiles = Config::kTiles, kHeld = Config::kHeld, kPitch = Config::kPitch;
  static constexpr int kOnChip = kHeld + Config::kStashed, kSpan = 4 * kChunkElements<T>;

 public:
  /// `weights` are one direction's.
  CUPOLA_DEVICE Product(Shared& shared, const T* weights, int first_unit)
      : shared_(shared), weights_(weights), first_unit_(first_unit) {
#pragma unroll
    for (int i = 0; i < kHeld * kTiles; ++i) held_[i] = fetch(i / kTiles, i % kTiles);
    if constexpr (Config::kUsesTensorCores) {
      // Or the assembler would leave the words as they were loaded, and arrange them at every step.
#pragma unroll
      for (int i = 0; i < kHeld * kTiles * 4; ++i) {
        auto& [first, second] = held_[i / 4];
        first.at[i % 4] = kept(first.at[i % 4]), second.at[i % 4] = kept(second.at[i % 4]);
      }
    }
    if constexpr (kOnChip > kHeld) {
#pragma unroll 4
      for (int i = kHeld * kTiles; i < kOnChip * kTiles; ++i) {
        const Slab slab = fetch(i / kTiles, i % kTiles);
        stash(i, 0) = slab.first, stash(i, 1) = slab.second;
      }
    }
  }

  /// Leaves each warp's sums in `partial`, from the states in that `buffer` of `hidden`.
  CUPOLA_DEVICE void multiply(int buffer) const {
#pragma unroll 1
    for (int first = 0; first < Config::kBatch; first += Config::kAtOnce) {
      Sums sums;
      const auto add = [&](int span, auto weights) {
        sums.add(
            [&](int row) { return load_chunk(&shared_.hidden[buffer][first + row][depth(span)]); },
            weights);
      };
#pragma unroll
      for (int span = 0; span < kHeld; ++span) {
        add(span, [&](int tile) { return held_[span * kTiles + tile]; });
      }
      if constexpr (kOnChip > kHeld) {
#pragma unroll 4
        for (int span = kHeld; span < kOnChip; ++span) {
          add(span, [&](int tile) {
            return Slab{stash(span * kTiles + tile, 0), stash(span * kTiles + tile, 1)};
          });
        }
      }
#pragma unroll 2
      for (int span = kOnChip; span < Config::kSpans; ++span) {
        add(span, [&](int tile) { return fetch(span, tile); });
      }
      sums.for_each([&](int row, int column, Wide<T> sum) {
        shared_.partial[along()][first + row][first_row() + column] = sum;
      });
    }
  }

 private:
  static CUPOLA_DEVICE int along() { return threadIdx.x / 32 % Config::kAlong; }
  static CUPOLA_DEVICE int first_row() { return threadIdx.x / 32 / Config::kAlong * 16 * kTiles; }
  static CUPOLA_DEVICE int depth(int span) {
    return (along() * Config::kSpans + span) * kSpan + threadIdx.x % 4 * kChunkElements<T>;
  }

  CUPOLA_DEVICE Slab fetch(int span, int tile) const {
    const auto chunk = [&](int row) {
      const int gate = row / Config::kUnits, unit = first_unit_ + row % Config::kUnits;
      const bool is_inside = gate < Config::kGates && unit < kPitch && depth(span) < kPitch;
      return is_inside ? load_chunk(weights_ + i64(gate * kPitch + unit) * kPitch + depth(span))
                       : Chunk{};
    };
    const int row = first_row() + 16 * tile + fragment_row();
    return Sums::arrange(chunk(row), chunk(row + 8));
  }

  CUPOLA_DEVICE Chunk& stash(int slab, int half) const {
    return shared_.stash[slab - kHeld * kTiles][half][threadIdx.x];
  }

  Shared& shared_;
  const T* weights_;
  int first_unit_;
  Slab held_[kHeld > 0 ? kHeld * kTiles : 1];
};

}  // namespace recurrent
