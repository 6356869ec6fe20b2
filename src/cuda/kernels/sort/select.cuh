#pragma once

// Radix selection by one team. Histograms of one digit after another close in on the last rank
// that is wanted, until the keys that may have a wanted rank fit a bitonic network. Where too many
// keys are equal, the digits of their positions follow.

#include "sort/bitonic.cuh"

/// Keys that a team reads in chunks of Config::kTeam * Config::kItems. If there is only one chunk,
/// it stays in registers. Its padding has the last radix, and so ranks after every key.
template <class C>
struct Chunks {
  using Radix = typename OrderOf<C>::Radix;
  static constexpr u32 kSize = C::kTeam * C::kItems;

  const typename C::Element* keys;
  u32 length;
  Radix radixes[C::kItems];

  static CUPOLA_DEVICE u32 place(int item) {
    return (item / C::kRun * C::kTeam + threadIdx.x % C::kTeam) * C::kRun + item % C::kRun;
  }

  CUPOLA_DEVICE void load(u32 start) {
#pragma unroll
    for (int i = 0; i < C::kItems; i += C::kRun) {
      const bool is_inside = start + place(i) < length;
      const auto run = load_run<C::kRun>(keys + (is_inside ? start + place(i) : 0));
#pragma unroll
      for (int j = 0; j < C::kRun; ++j) {
        radixes[i + j] = is_inside ? OrderOf<C>::radix_of(run.at[j]) : OrderOf<C>::kLast;
      }
    }
  }

  /// Calls `visit(start)` with each chunk in `radixes`.
  template <class Visit>
  CUPOLA_DEVICE void for_each(Visit visit) {
    if (length <= kSize) return visit(0);
    for (u32 start = 0; start < length; start += kSize) {
      load(start);
      visit(start);
    }
  }
};

/// The numbers from `low` on that differ from it only in their last `bits`.
template <class Number>
struct Prefix {
  Number low;
  int bits;

  CUPOLA_DEVICE Number high() const {
    return low + (bits == 0 ? 0 : ~Number{0} >> (8 * sizeof(Number) - bits));
  }
};

template <class C>
struct Selection {
  using Radix = typename OrderOf<C>::Radix;
  using Entry = typename C::Entry;
  static constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;

  Chunks<C>& chunks;
  u32* counts;
  u32 rank;
  /// The keys that are still in question, and the number of those before them.
  u32 inside = chunks.length, before = 0;
  Prefix<Radix> radixes{0, OrderOf<C>::kBits};
  Prefix<u32> positions{0, 32};

  static CUPOLA_DEVICE void sync() { C::kTeam == 32 ? __syncwarp() : __syncthreads(); }

  /// With Config::kOneRank, the keys before those in question are of no interest.
  CUPOLA_DEVICE bool is_done() const { return (C::kOneRank ? 0 : before) + inside <= C::kCapacity; }

  CUPOLA_DEVICE void close_in() {
    narrow(radixes, [&](Radix radix, u32) { return radix - radixes.low; });
    if (is_done()) return;
    positions.bits = 32 - __clz(chunks.length - 1);
    narrow(positions, [&](Radix radix, u32 position) {
      return radix == radixes.low ? position - positions.low : ~0u;
    });
  }

  /// Puts the positions of the keys that are left into `entries`, in any order.
  CUPOLA_DEVICE void collect(Entry* entries, u32* taken) {
    using Mask = Choose<(C::kItems > 32), u64, u32>;
    const Radix low = C::kOneRank ? radixes.low : 0, span = radixes.high() - low;
    const u32 earliest = C::kOneRank ? positions.low : 0, later = positions.high() - earliest;
    chunks.for_each([&](u32 start) {
      Mask left = 0;
#pragma unroll
      for (int i = 0; i < C::kItems; ++i) left |= Mask{chunks.radixes[i] - low <= span} << i;
      if (positions.bits < 32) {
#pragma unroll
        for (int i = 0; i < C::kItems; ++i) {
          const bool is_equal = chunks.radixes[i] == radixes.low;
          left &= ~(Mask{is_equal && start + chunks.place(i) - earliest > later} << i);
        }
      }
      for (; left != 0; left &= left - 1) {
        const u32 position =
            start + chunks.place((C::kItems > 32 ? __ffsll(left) : __ffs(left)) - 1);
        if (position < chunks.length) entries[atomicAdd(taken, 1)] = Entry::of(0, position);
      }
    });
  }

 private:
  /// Lengthens a prefix, a digit at a time. `excess(radix, position)` is how far above its `low` a
  /// key lies.
  template <class Number, class Function>
  CUPOLA_DEVICE void narrow(Prefix<Number>& prefix, Function excess) {
    while (prefix.bits > 0 && !is_done()) {
      prefix.bits = (prefix.bits - 1) / kDigitBits * kDigitBits;
      for (u32 i = threadIdx.x % C::kTeam * 4; i < kBins; i += C::kTeam * 4) {
        store_run<4>(counts + i, {0, 0, 0, 0});
      }
      sync();
      chunks.for_each([&](u32 start) {
#pragma unroll
        for (int i = 0; i < C::kItems; ++i) {
          const Number digit = excess(chunks.radixes[i], start + chunks.place(i)) >> prefix.bits;
          count_digit(counts, digit, Number{kBins});
        }
      });
      sync();
      const Bin bin = find_bin<kBins>(counts, rank - before);
      sync();
      prefix.low += Number{bin.digit} << prefix.bits;
      before += bin.before;
      inside = bin.inside;
    }
  }
};

/// A warp or a block for each row. With Config::kInParts a block takes one chunk of a row instead,
/// and the best `count` of each chunk lie side by side in the result, whose rows have `columns`.
template <class C>
CUPOLA_DEVICE void select_ranks(const Sorting<C>& s, i64 columns) {
  using Entry = typename C::Entry;
  constexpr u32 kPart = Chunks<C>::kSize;
  auto& shared = dynamic_shared<typename C::Shared>();
  const u32 team = threadIdx.x / C::kTeam, member = threadIdx.x % C::kTeam;
  const u32 parts = C::kInParts ? (s.length + kPart - 1) / kPart : 1;
  const i64 row = i64(blockIdx.x / parts) * (C::kThreads / C::kTeam) + team;
  const u32 part = blockIdx.x % parts, start = part * kPart;
  if (member == 0) shared.taken[team] = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (row >= s.rows) return;

  Chunks<C> chunks{s.keys + row * s.length + start,
                   C::kInParts ? min(u32(s.length) - start, kPart) : u32(s.length)};
  if (chunks.length <= kPart) chunks.load(0);
  const u32 count = min(u32(s.count), chunks.length);
  Selection<C> selection{chunks, shared.counts[team], u32(s.first) + count - 1};
  selection.sync();
  selection.close_in();
  selection.collect(shared.entries[team], &shared.taken[team]);
  selection.sync();
  if (member >= C::kSorters) return;

  Network<Entry, C::kSorters, C::kCapacity / C::kSorters> network{shared.entries[team]};
  const u32 taken = shared.taken[team];
#pragma unroll
  for (int i = 0; i < C::kCapacity / C::kSorters; ++i) {
    const bool is_taken = i * C::kSorters + member < taken;
    const u32 position = is_taken ? network.shared[i * C::kSorters + member].position() : 0;
    const auto radix = OrderOf<C>::radix_of(chunks.keys[position]);
    network.own[i] = is_taken ? Entry::of(radix, position) : Entry::last();
  }
  network.sync();
  network.sort();
  network.for_ranks(s.first - (C::kOneRank ? selection.before : 0), count, [&](u32 i, Entry entry) {
    s.write(row * columns + part * s.count + i, row, start + entry.position(), entry.radix());
  });
}
