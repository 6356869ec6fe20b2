#pragma once

// Embedding bags. A thread reduces one run of a bag's columns, and reads the rows where they lie.
// Long bags are dealt to Config::kParts threads, whose sums meet in a fixed order.

#include "core/pdl.cuh"
#include "core/scalar.cuh"

enum class BagMode { sum, mean, max };

/// A strided vector.
template <class T>
struct Line {
  const T* data;
  i64 stride;

  CUPOLA_DEVICE T operator[](i64 i) const { return data[i * stride]; }
};

/// The operands of the IR's op for one table.
template <class C>
struct BagTable {
  const typename C::Element* rows;
  Line<typename C::Id> ids, offsets;
  Line<typename C::Element> weights;
  i64 height, id_count, offset_count, skipped;
};

template <class C>
struct BagSum {
  using F = Wide<typename C::Element>;

  F columns[C::kRun];
  i64 rows;
  bool is_faulty;

  /// As in eager, a NaN is a maximum only if it comes first.
  CUPOLA_DEVICE void add(const Run<typename C::Element, C::kRun>& run, F weight, bool counts) {
#pragma unroll
    for (int i = 0; i < C::kRun; ++i) {
      const F x = widen(run.at[i]);
      if constexpr (C::kMode == BagMode::max) {
        columns[i] = counts && (rows == 0 || x > columns[i]) ? x : columns[i];
      } else {
        columns[i] += C::kHasWeights ? weight * x : x;
      }
    }
    rows += counts;
  }

  /// Takes the ids from `begin` on that are Config::kParts apart. Config::kAtOnce rows are in
  /// flight together, and with them the next ids.
  CUPOLA_DEVICE void gather(const BagTable<C>& table, i64 begin, i64 end, i64 width, i64 column) {
    constexpr int kStep = C::kAtOnce * C::kParts;
    typename C::Id ids[C::kAtOnce];
    const auto fetch_ids = [&](i64 first) {
#pragma unroll
      for (int i = 0; i < C::kAtOnce; ++i) ids[i] = table.ids[min(first + i * C::kParts, end - 1)];
    };
    if (begin < end) fetch_ids(begin);
    for (i64 first = begin; first < end; first += kStep) {
      Run<typename C::Element, C::kRun> runs[C::kAtOnce];
      F weights[C::kAtOnce];
      bool counts[C::kAtOnce];
#pragma unroll
      for (int i = 0; i < C::kAtOnce; ++i) {
        const i64 at = first + i * C::kParts, id = ids[i];
        const bool is_row = u64(id) < u64(table.height);
        is_faulty |= !is_row;
        counts[i] = at < end & is_row & id != table.skipped;
        runs[i] = load_run<C::kRun>(or_zeros(table.rows + id * width + column, counts[i]));
        if constexpr (C::kHasWeights) {
          weights[i] = load_widened(table.weights.data + at * table.weights.stride, counts[i]);
        }
      }
      if (first + kStep < end) fetch_ids(first + kStep);
#pragma unroll
      for (int i = 0; i < C::kAtOnce; ++i) add(runs[i], C::kHasWeights ? weights[i] : 1, counts[i]);
    }
  }

  /// Leaves the sum of all parts with the first.
  CUPOLA_DEVICE void join_parts() {
    constexpr int kSlots = C::kThreads / C::kParts;
    __shared__ BagSum parts[C::kThreads];
    parts[threadIdx.x] = *this;
    __syncthreads();
    if (threadIdx.x >= kSlots) return;
#pragma unroll 4
    for (int part = 1; part < C::kParts; ++part) {
      const BagSum& other = parts[part * kSlots + threadIdx.x];
#pragma unroll
      for (int i = 0; i < C::kRun; ++i) columns[i] += other.columns[i];
      rows += other.rows;
      is_faulty |= other.is_faulty;
    }
  }
};

/// The work of one of a table's blocks. Its bags have `slots` runs in all, and lie `pitch` apart.
template <class C>
CUPOLA_DEVICE void reduce_bags(const BagTable<C>& table, typename C::Element* to, i32* fault,
                               u32 block, typename C::Index slots, typename C::Index width,
                               i64 pitch) {
  using Index = typename C::Index;
  using F = Wide<typename C::Element>;
  constexpr int kSlots = C::kThreads / C::kParts;
  const Index slot = Index(block) * kSlots + threadIdx.x % kSlots, runs = width / C::kRun;
  const Index bag = quotient(slot, runs), column = (slot - bag * runs) * C::kRun;
  const int part = threadIdx.x / kSlots;
  wait_for_previous_kernel();
  let_next_kernel_start();

  BagSum<C> sum{};
  if (slot < slots) {
    const i64 begin = table.offsets[bag],
              next = table.offsets[min(bag + 1ll, table.offset_count - 1)];
    const i64 end = bag + 1 < table.offset_count ? next : table.id_count;
    sum.is_faulty = begin < 0 || begin > end || end > table.id_count || (bag == 0 && begin != 0);
    if (!sum.is_faulty) sum.gather(table, begin + part, end, width, column);
  }
  if constexpr (C::kParts > 1) sum.join_parts();
  if (slot >= slots || part > 0) return;

  if (sum.is_faulty) *fault = 1;
#pragma unroll
  for (F& x : sum.columns) {
    if (C::kMode == BagMode::mean && sum.rows > 0) x /= F(sum.rows);
    if (sum.is_faulty) x = __uint_as_float(0x7fc00000);
  }
  store_run<C::kRun>(to + i64(bag) * pitch + column, sum.columns);
}
