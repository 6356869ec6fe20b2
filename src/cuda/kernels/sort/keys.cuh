#pragma once

// What the kernels that sort and select share. They order keys by their *radixes*, which are
// unsigned integers, and equal keys by their positions in the row.

#include "core/copy.cuh"
#include "core/pdl.cuh"

template <class T>
using BitsOf =
    Choose<sizeof(T) == 8, u64, Choose<sizeof(T) == 4, u32, Choose<sizeof(T) == 2, u16, u8>>>;

template <class T, bool Descending>
struct Order {
  using Radix = Choose<sizeof(T) == 8, u64, u32>;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr Radix kLast = ~Radix{0} >> (8 * sizeof(Radix) - kBits), kSign = kLast / 2 + 1;
  static constexpr Radix kFlip = Descending ? kLast : 0;

  /// Both zeros have one radix, and so have all NaNs.
  static CUPOLA_DEVICE Radix radix_of(T key) {
    BitsOf<T> bits;
    memcpy(&bits, &key, sizeof(T));
    if constexpr (is_float<T>) {
      const Radix below_zero = Descending ? Radix{bits} - 1 : -Radix{bits} & kLast;
      const Radix radix = bits >= kSign ? below_zero : bits ^ kSign ^ kFlip;
      return widen(key) != widen(key) ? kLast ^ kFlip : radix;
    } else if constexpr (is_same<T, bool>) {
      return Radix{bits != 0} ^ kFlip;
    } else {
      return bits ^ (is_same<T, u8> ? 0 : kSign) ^ kFlip;
    }
  }

  /// The inverse. It reads the `original` only if several keys have that radix.
  static CUPOLA_DEVICE T key_of(Radix radix, const T* original) {
    radix ^= kFlip;
    BitsOf<T> bits = radix ^ (is_same<T, bool> || is_same<T, u8> ? 0 : kSign);
    if constexpr (is_float<T>) {
      if (radix == kSign || radix == kLast) return *original;
      if (radix < kSign) bits = -radix;
    }
    T key;
    memcpy(&key, &bits, sizeof(T));
    return key;
  }
};

template <class C>
using OrderOf = Order<typename C::Element, C::kDescending>;

/// The matrix `keys`, of whose rows the ranks from `first` on go to the `count` columns of
/// `values` and `indices`. Config says which of those two are wanted, and whether an index is a
/// key's position, or what `origins` holds for it.
template <class C>
struct Sorting {
  using T = typename C::Element;

  const T* keys;
  const i64* origins;
  T* values;
  i64* indices;
  i64 rows, length, first, count;

  CUPOLA_DEVICE i64 index_of(i64 row, i64 position) const {
    return C::kHasOrigins ? origins[row * length + position] : position;
  }

  /// Makes the key at `position` the results' element `to`.
  CUPOLA_DEVICE void write(i64 to, i64 row, i64 position, typename OrderOf<C>::Radix radix) const {
    if constexpr (C::kValues)
      values[to] = OrderOf<C>::key_of(radix, keys + row * length + position);
    if constexpr (C::kIndices) indices[to] = index_of(row, position);
  }
};

CUPOLA_DEVICE u32 lane() { return threadIdx.x % 32; }
CUPOLA_DEVICE u32 lanes_below() { return (1u << lane()) - 1; }

/// The sum over this lane and those below it, in the first `Lanes` lanes of a warp.
template <int Lanes = 32, class N>
CUPOLA_DEVICE N running_sum(N x) {
#pragma unroll
  for (int apart = 1; apart < Lanes; apart *= 2) {
    const N below = __shfl_up_sync(~0u, x, apart);
    if (lane() >= apart) x += below;
  }
  return x;
}

CUPOLA_DEVICE u32 warp_sum(u32 x) { return __shfl_sync(~0u, running_sum(x), 31); }

/// Adds a digit to a histogram in shared memory, if it is below `bins`. There must be one more bin.
template <class Number>
CUPOLA_DEVICE void count_digit(u32* counts, Number digit, Number bins) {
#if __CUDA_ARCH__ >= 800
  // The lanes that meet in that spare bin count as one, which costs less than a branch.
  atomicAdd(counts + min(digit, bins), 1);
#else
  if (digit < bins) atomicAdd(counts + digit, 1);
#endif
}

/// One bin of a histogram, with how many keys lie before it and inside it.
struct Bin {
  u32 digit, before, inside;
};

/// The bin that holds a rank. A whole warp searches: each lane sums a stretch of the bins, and
/// then all look into the stretch that has it.
template <int Bins>
CUPOLA_DEVICE Bin find_bin(const u32* counts, u32 rank) {
  constexpr int kLanes = Bins < 32 ? Bins : 32, kEach = Bins / kLanes, kRun = kEach < 4 ? kEach : 4;
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < kEach; i += kRun) {
    for (u32 count : load_run<kRun>(counts + lane() % kLanes * kEach + i).at) own += count;
  }
  const u32 through = running_sum<kLanes>(own);
  const u32 owner = __ffs(__ballot_sync(~0u, rank < through)) - 1;
  const u32 before = __shfl_sync(~0u, through - own, owner);
  if constexpr (kEach == 1) {
    return {owner, before, __shfl_sync(~0u, own, owner)};
  } else {
    const Bin bin = find_bin<kEach>(counts + owner * kEach, rank - before);
    return {owner * kEach + bin.digit, before + bin.before, bin.inside};
  }
}

/// The Config::kThreads * Config::kItems adjacent keys that a block takes at once. Each warp has a
/// stretch, and reads it 32 keys at a time, so their order is by warp, then item, then lane.
template <class C>
struct KeyTile {
  static constexpr int kSize = C::kThreads * C::kItems;

  /// Of a thread's item in the tile.
  static CUPOLA_DEVICE u32 place(int item) {
    return (threadIdx.x / 32 * C::kItems + item) * 32 + lane();
  }

  /// An item past the first `size` is a copy of the first, which spares the loads their branches.
  template <class T>
  static CUPOLA_DEVICE void load(T (&items)[C::kItems], const T* from, u32 size) {
#pragma unroll
    for (int i = 0; i < C::kItems; ++i) items[i] = from[place(i) < size ? place(i) : 0];
  }
};
