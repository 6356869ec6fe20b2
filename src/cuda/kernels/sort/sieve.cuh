#pragma once

// Radix selection by many blocks, each with a part of a row. One launch for each digit finds the
// radix of the last rank that is wanted. Another tallies the keys below and at that radix in each
// part, and the last copies the wanted ones, keeping equal keys in their order.

#include "sort/keys.cuh"

/// What the digits so far say of a row.
struct Found {
  u64 low;     ///< The least radix that the rank may have.
  u64 before;  ///< How many keys are below that.
};

struct Tally {
  u32 below, equal;
};

template <class C>
struct Sieve {
  using Radix = typename OrderOf<C>::Radix;
  using Tile = KeyTile<C>;
  static constexpr int kBins = 1 << C::kDigitBits;

  Sorting<C> s;
  u32* counts;     ///< [rows, passes, bins]
  Found* found;    ///< [rows, passes]
  Tally* tallies;  ///< [rows, parts]
  i64 parts, span;

  CUPOLA_DEVICE void clear() const {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int i = threadIdx.x; i < kBins; i += C::kThreads) counts[i64(blockIdx.x) * kBins + i] = 0;
  }

  CUPOLA_DEVICE void count(int pass) const {
    __shared__ u32 own[kBins + 1];
    for (int i = threadIdx.x; i < kBins; i += C::kThreads) own[i] = 0;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Radix low = after(pass).low, bins = Radix{1} << (shift(pass - 1) - shift(pass));
    for_tiles([&](const auto& keys, u32, u32 size) {
#pragma unroll
      for (int i = 0; i < C::kItems; ++i) {
        const Radix digit = (OrderOf<C>::radix_of(keys[i]) - low) >> shift(pass);
        count_digit(own, Tile::place(i) < size ? digit : bins, bins);
      }
    });
    __syncthreads();
    for (int i = threadIdx.x; i < bins; i += C::kThreads) {
      if (own[i] != 0) atomicAdd(counts + (row() * C::kPasses + pass) * kBins + i, own[i]);
    }
  }

  CUPOLA_DEVICE void tally() const {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Radix radix = after(C::kPasses).low;
    Tally own{};
    for_tiles([&](const auto& keys, u32, u32 size) { add(own, keys, size, radix); });
    const Tally all = over_warps(own).all;
    if (threadIdx.x == 0) tallies[blockIdx.x] = all;
  }

  /// With Config::kOneRank it gives just that one. Otherwise it gives all ranks up to the last
  /// that is wanted, out of order.
  CUPOLA_DEVICE void collect() const {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Found last = found[(row() + 1) * C::kPasses - 1];
    const Radix radix = last.low;
    const u32 end = s.first + s.count, first = C::kOneRank ? s.first : 0;
    Tally earlier{};
    for (u32 i = threadIdx.x; i < part(); i += C::kThreads) {
      const Tally other = tallies[blockIdx.x - part() + i];
      earlier = {earlier.below + other.below, earlier.equal + other.equal};
    }
    earlier = over_warps(earlier).all;
    const Tally here = tallies[blockIdx.x];
    const u32 equal_from = last.before + earlier.equal;
    if ((C::kOneRank || here.below == 0) && (equal_from >= end || equal_from + here.equal <= first))
      return;

    for_tiles([&](const auto& keys, u32 start, u32 size) {
      Tally own{};
      add(own, keys, size, radix);
      const auto [before, all] = over_warps(own);
      u32 below_to = earlier.below + before.below;
      u32 equal_to = last.before + earlier.equal + before.equal;
      earlier = {earlier.below + all.below, earlier.equal + all.equal};
#pragma unroll
      for (int i = 0; i < C::kItems; ++i) {
        const Radix own = OrderOf<C>::radix_of(keys[i]);
        const bool is_kept = Tile::place(i) < size && own <= radix;
        const u32 kept = __ballot_sync(~0u, is_kept);
        if (kept == 0) continue;
        const u32 equal = __ballot_sync(~0u, is_kept && own == radix), below = kept ^ equal;
        const u32 to = own < radix ? below_to + __popc(below & lanes_below())
                                   : equal_to + __popc(equal & lanes_below());
        if (is_kept && to - first < end - first) {
          s.write(row() * (end - first) + to - first, row(), start + Tile::place(i), own);
        }
        below_to += __popc(below), equal_to += __popc(equal);
      }
    });
  }

 private:
  CUPOLA_DEVICE i64 row() const { return blockIdx.x / u32(parts); }
  CUPOLA_DEVICE u32 part() const { return blockIdx.x % u32(parts); }
  /// How many bits follow a pass's digit.
  static CUPOLA_DEVICE int shift(int pass) {
    return OrderOf<C>::kBits - min((pass + 1) * C::kDigitBits, OrderOf<C>::kBits);
  }

  /// What is known once that many passes have counted. Each block works out the last step.
  CUPOLA_DEVICE Found after(int passes) const {
    __shared__ Found known;
    if (threadIdx.x < 32) {
      const i64 previous = row() * C::kPasses + passes - 1;
      Found now = passes > 1 ? found[previous - 1] : Found{};
      if (passes > 0) {
        const Bin bin =
            find_bin<kBins>(counts + previous * kBins, s.first + s.count - 1 - now.before);
        now = {now.low + (u64{bin.digit} << shift(passes - 1)), now.before + bin.before};
        if (threadIdx.x == 0 && part() == 0) found[previous] = now;
      }
      if (threadIdx.x == 0) known = now;
    }
    __syncthreads();
    return known;
  }

  /// Calls `visit(keys, start, size)` for each tile of this block's part.
  template <class Visit>
  CUPOLA_DEVICE void for_tiles(Visit visit) const {
    const u32 end = min((part() + 1) * span, s.length);
    for (u32 start = part() * span; start < end; start += Tile::kSize) {
      typename C::Element keys[C::kItems];
      Tile::load(keys, s.keys + row() * s.length + start, end - start);
      visit(keys, start, end - start);
    }
  }

  static CUPOLA_DEVICE void add(Tally& tally, const typename C::Element (&keys)[C::kItems],
                                u32 size, Radix radix) {
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) {
      const Radix own = OrderOf<C>::radix_of(keys[i]);
      tally.below += Tile::place(i) < size && own < radix;
      tally.equal += Tile::place(i) < size && own == radix;
    }
  }

  struct Sums {
    Tally before, all;  ///< Over the warps before this one, and over the block.
  };

  static CUPOLA_DEVICE Sums over_warps(Tally own) {
    __shared__ Tally warps[C::kThreads / 32];
    own = {warp_sum(own.below), warp_sum(own.equal)};
    if (lane() == 0) warps[threadIdx.x / 32] = own;
    __syncthreads();
    Sums sums{};
#pragma unroll
    for (int warp = 0; warp < C::kThreads / 32; ++warp) {
      if (warp == threadIdx.x / 32) sums.before = sums.all;
      sums.all = {sums.all.below + warps[warp].below, sums.all.equal + warps[warp].equal};
    }
    __syncthreads();
    return sums;
  }
};
