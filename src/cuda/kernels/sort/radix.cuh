#pragma once

// A radix sort of long rows, from the last digit to the first. For each digit, one kernel counts it
// in each tile, another sums those counts along the row, and a third moves the tiles' keys. No
// block waits for another.
//
// Integers seldom use all their digits. With Config::kHasSpan they are sorted by their distance
// from the least, and the passes that this leaves with nothing to do are skipped.

#include "sort/keys.cuh"

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

/// The least and the greatest of some radixes.
struct alignas(16) Span {
  u64 least = ~u64{0}, most = 0;

  CUPOLA_DEVICE void join(const Span& other) {
    least = min(least, other.least), most = max(most, other.most);
  }
  /// With those of the warp's other lanes.
  CUPOLA_DEVICE void join_lanes() {
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2) {
      join({__shfl_xor_sync(~0u, least, apart), __shfl_xor_sync(~0u, most, apart)});
    }
  }
};

/// Each block of 1,024 leaves in `spans` that of its share of `count` keys, or of as many spans.
template <class C, class T>
CUPOLA_DEVICE void find_span(const T* items, i64 count, Span* spans) {
  __shared__ u64 least[32], most[32];
  wait_for_previous_kernel();
  let_next_kernel_start();
  Span own;
#pragma unroll 8
  for (i64 i = blockIdx.x * 1024 + threadIdx.x; i < count; i += gridDim.x * 1024) {
    if constexpr (is_same<T, Span>) {
      own.join(items[i]);
    } else {
      const u64 radix = OrderOf<C>::radix_of(items[i]);
      own.join({radix, radix});
    }
  }
  own.join_lanes();
  if (lane() == 0) least[threadIdx.x / 32] = own.least, most[threadIdx.x / 32] = own.most;
  __syncthreads();
  own = {least[lane()], most[lane()]};
  own.join_lanes();
  if (threadIdx.x == 0) spans[blockIdx.x] = own;
}

/// One digit's pass over rows that are cut into tiles, a block for each.
template <class C>
struct RadixPass {
  using T = typename C::Element;
  using Position = typename C::Position;
  static constexpr int kTile = C::kTile;

  /// For each row: how often each tile has each digit, and then one more line, for the totals.
  /// Summing makes that how often the tiles before it do. Rows of few tiles are not summed.
  Position* counts;
  i64 length;
  int shift;
  const Span* span;
  const T* unsorted;
  typename OrderOf<C>::Radix least = 0;

  /// Waits for the previous kernel, and says whether there is anything to do. It is the first
  /// passes that are skipped, so the last always writes the result.
  CUPOLA_DEVICE bool start_work() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (C::kHasSpan) {
      const auto [from, to] = *span;
      least = from;
      shift -= (__clzll((to - from) | 1) - (64 - OrderOf<C>::kBits)) / kDigitBits * kDigitBits;
    }
    return shift >= 0;
  }
  CUPOLA_DEVICE bool is_first() const { return C::kHasSpan && shift == 0; }
  /// What it sorts, given what the pass before it was to write.
  CUPOLA_DEVICE const T* keys(const T* moved) const { return is_first() ? unsorted : moved; }

  CUPOLA_DEVICE u32 tiles() const { return (length + kTile - 1) / kTile; }
  CUPOLA_DEVICE i64 row() const { return blockIdx.x / tiles(); }
  CUPOLA_DEVICE u32 tile() const { return blockIdx.x % tiles(); }
  CUPOLA_DEVICE i64 start() const { return i64(tile()) * kTile; }
  CUPOLA_DEVICE u32 size() const { return min(length - start(), i64(kTile)); }
  CUPOLA_DEVICE Position* line(i64 row, u32 tile) const {
    return counts + (row * (tiles() + 1) + tile) * kDigits;
  }
  CUPOLA_DEVICE u32 digit_of(T key) const {
    return (OrderOf<C>::radix_of(key) - least) >> shift & (kDigits - 1);
  }
};

template <class C>
CUPOLA_DEVICE void count_digits(const typename C::Element* keys, RadixPass<C> pass) {
  __shared__ u32 counts[kDigits];
  if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
  if (!pass.start_work()) return;
  typename C::Element own[C::kItems];
  const u32 size = pass.size();
  KeyTile<C>::load(own, pass.keys(keys) + pass.row() * pass.length + pass.start(), size);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < C::kItems; ++i) {
    if (KeyTile<C>::place(i) < size) atomicAdd(&counts[pass.digit_of(own[i])], 1);
  }
  __syncthreads();
  if (threadIdx.x < kDigits) pass.line(pass.row(), pass.tile())[threadIdx.x] = counts[threadIdx.x];
}

/// A block of 1,024 takes `Own` of a row's digits. Each thread has one of them in a stretch of the
/// tiles.
template <int Own, class C>
CUPOLA_DEVICE void sum_counts(RadixPass<C> pass) {
  using Position = typename C::Position;
  constexpr int kStretches = 1024 / Own, kBlocks = kDigits / Own;
  __shared__ Position sums[32][Own];
  Position* column =
      pass.line(blockIdx.x / kBlocks, 0) + blockIdx.x % kBlocks * Own + threadIdx.x % Own;
  const u32 tiles = pass.tiles(), each = (tiles + kStretches - 1) / kStretches;
  const u32 begin = min(threadIdx.x / Own * each, tiles), end = min(begin + each, tiles);
  if (!pass.start_work()) return;

  Position own = 0;
#pragma unroll 8
  for (u32 tile = begin; tile < end; ++tile) own += column[i64(tile) * kDigits];
  Position through = own;
#pragma unroll
  for (int apart = Own; apart < 32; apart *= 2) {
    const Position below = __shfl_up_sync(~0u, through, apart);
    if (lane() >= apart) through += below;
  }
  if (lane() >= 32 - Own) sums[threadIdx.x / 32][lane() % Own] = through;
  __syncthreads();
#pragma unroll 8
  for (u32 warp = 0; warp < threadIdx.x / 32; ++warp) through += sums[warp][lane() % Own];
  if (threadIdx.x >= 1024 - Own) column[i64(tiles) * kDigits] = through;

  constexpr int kAtOnce = 8;  // No load could pass the store before it.
  Position before = through - own;
  for (u32 tile = begin; tile < end; tile += kAtOnce) {
    Position counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) counts[i] = column[i64(min(tile + i, end - 1)) * kDigits];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (tile + i < end) column[i64(tile + i) * kDigits] = before;
      before += counts[i];
    }
  }
}

/// The lanes that have the same digit.
CUPOLA_DEVICE u32 peers_of(u32 digit) {
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    u32 alike;  // The compiler would take twice as many instructions.
    asm volatile(
        "{ .reg .pred is_set; setp.ne.u32 is_set, %1, 0;"
        "vote.sync.ballot.b32 %0, is_set, 0xffffffff; @!is_set not.b32 %0, %0; }"
        : "=r"(alike)
        : "r"(digit & 1 << bit));
    peers &= alike;
  }
  return peers;
}

/// For a block's first kDigits threads, the sum of `x` over the threads before. All must call it.
template <class N>
CUPOLA_DEVICE N sum_before(N x, N (&warps)[kDigits / 32]) {
  N before = running_sum(x) - x;
  if (lane() == 31 && threadIdx.x < kDigits) warps[threadIdx.x / 32] = before + x;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kDigits / 32; ++warp)
    before += warp < threadIdx.x / 32 ? warps[warp] : 0;
  return before;
}

/// Sorts a tile by one digit in shared memory, so that each digit's keys leave as a run. If indices
/// are wanted, the keys' positions go along. Config says whether an earlier pass has `carried`
/// them, and whether they are `moved` for a later one.
template <class C>
CUPOLA_DEVICE void move_keys(const Sorting<C>& s, RadixPass<C> pass,
                             const typename C::Position* carried, typename C::Position* moved) {
  using Position = typename C::Position;
  using Tile = KeyTile<C>;
  constexpr int kWarps = C::kThreads / 32;
  auto& shared = dynamic_shared<typename C::Shared>();
  u32* counts = shared.counts[threadIdx.x / 32];
#pragma unroll
  for (int i = 0; i < kDigits; i += 32) counts[i + lane()] = 0;
  const i64 row = pass.row(), start = row * s.length + pass.start();
  const u32 size = pass.size();
  if (!pass.start_work()) return;

  typename C::Element keys[C::kItems];
  Tile::load(keys, pass.keys(s.keys) + start, size);
  Position earlier = 0, in_row = 0;  // How often the digit threadIdx.x occurs.
  if (threadIdx.x < kDigits && pass.tiles() > C::kFewTiles) {
    earlier = pass.line(row, pass.tile())[threadIdx.x];
    in_row = pass.line(row, pass.tiles())[threadIdx.x];
  } else if (threadIdx.x < kDigits) {
#pragma unroll 8
    for (u32 tile = 0; tile < pass.tiles(); ++tile) {
      const Position count = pass.line(row, tile)[threadIdx.x];
      earlier += tile < pass.tile() ? count : 0;
      in_row += count;
    }
  }

  // A key's digit, above its rank among those of its warp with that digit. Padding ranks last.
  u32 slots[C::kItems];
#pragma unroll
  for (int i = 0; i < C::kItems; ++i) {
    const u32 digit = pass.digit_of(keys[i]) | (Tile::place(i) < size ? 0 : kDigits - 1);
    const u32 peers = peers_of(digit);
    __syncwarp();
    const u32 rank = counts[digit] + __popc(peers & lanes_below());
    __syncwarp();
    if (peers >> lane() == 1) counts[digit] = rank + 1;
    slots[i] = digit << 16 | rank;
  }
  __syncthreads();

  u32 in_tile = 0;
  if (threadIdx.x < kDigits) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) in_tile += shared.counts[warp][threadIdx.x];
  }
  u32 slot = sum_before(in_tile, shared.tile_sums);
  const Position place = sum_before(in_row, shared.row_sums) + earlier;
  if (threadIdx.x < kDigits) {
    shared.offsets[threadIdx.x] = place - slot;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const u32 count = shared.counts[warp][threadIdx.x];
      shared.counts[warp][threadIdx.x] = slot;
      slot += count;
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < C::kItems; ++i) {
    slots[i] = counts[slots[i] >> 16] + (slots[i] & 0xffff);
    shared.keys[slots[i]] = keys[i];
  }
  Position positions[C::kItems];
  if (C::kCarried && !pass.is_first()) {
    Tile::load(positions, carried + start, size);
  } else {
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) positions[i] = pass.start() + Tile::place(i);
  }
  __syncthreads();

  Position columns[C::kItems] = {};
  const auto is_wanted = [&](int i) {
    return i * C::kThreads + threadIdx.x < size && columns[i] < Position(s.count);
  };
#pragma unroll
  for (int i = 0; i < C::kItems; ++i) {
    const u32 from = i * C::kThreads + threadIdx.x;
    const auto key = shared.keys[from];
    columns[i] = shared.offsets[pass.digit_of(key)] + from - Position(s.first);
    if (C::kValues && is_wanted(i)) (s.values + row * s.count)[columns[i]] = key;
  }
  if constexpr (C::kIndices || C::kMoved) {
    auto& sorted = late(shared).positions;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) sorted[slots[i]] = positions[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) {
      const Position position = sorted[i * C::kThreads + threadIdx.x];
      if (!is_wanted(i)) continue;
      if constexpr (C::kIndices) {
        (s.indices + row * s.count)[columns[i]] = s.index_of(row, position);
      } else {
        (moved + row * s.count)[columns[i]] = position;
      }
    }
  }
}
