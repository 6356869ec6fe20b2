#pragma once

// A bitonic network on entries that a team of threads holds in its registers. It sorts short rows,
// and what a selection leaves of long ones.

#include "sort/keys.cuh"

/// A radix and a position in one word, which compares as the two do in turn.
template <class Word>
struct PackedEntry {
  static constexpr int kHalf = 4 * sizeof(Word);
  Word word;

  static CUPOLA_DEVICE PackedEntry of(u32 radix, u32 position) {
    return {Word{radix} << kHalf | position};
  }
  static CUPOLA_DEVICE PackedEntry last() { return {~Word{0}}; }
  CUPOLA_DEVICE u32 radix() const { return word >> kHalf; }
  CUPOLA_DEVICE u32 position() const { return word & ~Word{0} >> kHalf; }
  CUPOLA_DEVICE bool operator<(PackedEntry other) const { return word < other.word; }
  CUPOLA_DEVICE PackedEntry in_lane(int mask) const { return {__shfl_xor_sync(~0u, word, mask)}; }
};

/// The same for keys of 64 bits.
struct WideEntry {
  u32 high, middle, low;

  static CUPOLA_DEVICE WideEntry of(u64 radix, u32 position) {
    return {u32(radix >> 32), u32(radix), position};
  }
  static CUPOLA_DEVICE WideEntry last() { return {~0u, ~0u, ~0u}; }
  CUPOLA_DEVICE u64 radix() const { return u64{high} << 32 | middle; }
  CUPOLA_DEVICE u32 position() const { return low; }
  CUPOLA_DEVICE bool operator<(WideEntry other) const {
    i32 borrow;  // Of a subtraction in 96 bits.
    asm("{ .reg .u32 unused; sub.cc.u32 unused, %1, %2; subc.cc.u32 unused, %3, %4;"
        "subc.cc.u32 unused, %5, %6; subc.u32 %0, 0, 0; }"
        : "=r"(borrow)
        : "r"(low), "r"(other.low), "r"(middle), "r"(other.middle), "r"(high), "r"(other.high));
    return borrow != 0;
  }
  CUPOLA_DEVICE WideEntry in_lane(int mask) const {
    return {__shfl_xor_sync(~0u, high, mask), __shfl_xor_sync(~0u, middle, mask),
            __shfl_xor_sync(~0u, low, mask)};
  }
};

/// `Team` adjacent threads with `Items` entries each, both powers of two. A team that is larger
/// than a warp starts its block, and all teams of a warp run together.
template <class Entry, int Team, int Items>
struct Network {
  Entry* shared;  ///< Room for the team's entries.
  Entry own[Items];

  static CUPOLA_DEVICE u32 member() { return threadIdx.x % Team; }

  /// Afterwards each member has `Items` adjacent ranks. A merge starts by mirroring, so that the
  /// smaller entry always goes to the lower place.
  CUPOLA_DEVICE void sort() {
#pragma unroll
    for (int size = 2; size <= Items; size *= 2) {
      order_items(size - 1);
#pragma unroll
      for (int apart = size / 4; apart > 0; apart /= 2) order_items(apart);
    }
#pragma unroll(Items > 2 ? 1 : 16)
    for (int members = 2; members <= Team; members *= 2) {
      order_members<true>(members - 1, members / 2);
#pragma unroll(Items > 2 ? 1 : 16)
      for (int apart = members / 4; apart > 0; apart /= 2) order_members<false>(apart, apart);
#pragma unroll
      for (int apart = Items / 2; apart > 0; apart /= 2) order_items(apart);
    }
  }

  /// Calls `visit(i, entry)` for the `count` ranks `first + i`. Adjacent members get adjacent ones.
  template <class Visit>
  CUPOLA_DEVICE void for_ranks(u32 first, u32 count, Visit visit) {
    if constexpr (Items == 1) {
      if (member() - first < count) visit(member() - first, own[0]);
    } else {
      // The skew spreads one member's items over the banks.
      const auto place = [](u32 owner, u32 item) {
        return item * Team + (owner + 2 * item) % Team;
      };
#pragma unroll
      for (int i = 0; i < Items; ++i) shared[place(member(), i)] = own[i];
      sync();
      for (u32 i = member(); i < count; i += Team) {
        visit(i, shared[place((first + i) / Items, (first + i) % Items)]);
      }
    }
  }

  static CUPOLA_DEVICE void sync() {
    if constexpr (Team <= 32) {
      __syncwarp();
    } else {
      asm volatile("bar.sync 1, %0;" ::"n"(Team) : "memory");
    }
  }

 private:
  CUPOLA_DEVICE void order_items(int mask) {
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      if (i > (i ^ mask)) continue;
      const Entry a = own[i], b = own[i ^ mask];
      const bool swaps = b < a;
      own[i] = swaps ? b : a;
      own[i ^ mask] = swaps ? a : b;
    }
  }

  /// Of two members that differ by `mask`, the one without the bit `upper` takes the smaller
  /// entries.
  template <bool Mirrors>
  CUPOLA_DEVICE void order_members(int mask, int upper) {
    Entry theirs[Items];
    if (Team <= 32 || mask < 32) {
#pragma unroll
      for (int i = 0; i < Items; ++i) theirs[i] = own[i].in_lane(mask);
    } else {
#pragma unroll
      for (int i = 0; i < Items; ++i) shared[i * Team + member()] = own[i];
      sync();
#pragma unroll
      for (int i = 0; i < Items; ++i) theirs[i] = shared[i * Team + (member() ^ mask)];
      sync();
    }
    const bool is_lower = (member() & upper) == 0;
#pragma unroll
    for (int i = 0; i < Items; ++i) {
      const Entry other = theirs[Mirrors ? Items - 1 - i : i];
      own[i] = other < own[i] == is_lower ? other : own[i];
    }
  }
};

/// Rows of at most Config::kTeam * Config::kItems keys, a team for each.
template <class C>
CUPOLA_DEVICE void sort_short_rows(const Sorting<C>& s) {
  using Entry = typename C::Entry;
  const u32 team = threadIdx.x / C::kTeam;
  const i64 row = i64(blockIdx.x) * (C::kThreads / C::kTeam) + team;
  Network<Entry, C::kTeam, C::kItems> network{dynamic_shared<typename C::Shared>().entries[team]};
  // A team without a row must still take part in its warp's shuffles.
  const auto* keys = s.keys + min(row, s.rows - 1) * s.length;
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll
  for (int i = 0; i < C::kItems; ++i) {
    const u32 position = i * C::kTeam + network.member();
    const bool is_inside = position < u32(s.length);
    const auto radix = OrderOf<C>::radix_of(keys[is_inside ? position : 0]);
    network.own[i] = is_inside ? Entry::of(radix, position) : Entry::last();
  }
  network.sort();
  network.for_ranks(s.first, row < s.rows ? s.count : 0, [&](u32 i, Entry entry) {
    s.write(row * s.count + i, row, entry.position(), entry.radix());
  });
}
