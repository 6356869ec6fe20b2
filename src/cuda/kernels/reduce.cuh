#pragma once

// Reductions over the threads that share a row. The order is fixed, so the bits are too.

#include "types.cuh"

/// Divides a block into teams, whose members' thread numbers are `Stride` apart.
template <int Threads, int Size, int Stride>
struct Teams {
  static constexpr int kThreads = Threads, kSize = Size, kStride = Stride;

  static CUPOLA_DEVICE int member() { return threadIdx.x / Stride % Size; }
  /// The team's number within the block.
  static CUPOLA_DEVICE int slot() {
    return threadIdx.x / (Stride * Size) * Stride + threadIdx.x % Stride;
  }
};

/// This thread's place in a stack of matrices, which blocks cover in tiles; or `outside`.
template <class Index, int Down, int Across>
CUPOLA_DEVICE Index slot_in_tile(Index height, Index width, Index outside) {
  const u32 tiles_across = (width + Across - 1) / Across, tiles_down = (height + Down - 1) / Down;
  const u32 band = blockIdx.x / tiles_across;
  const Index y = Index(band % tiles_down) * Down + threadIdx.x / Across;
  const Index x = Index(blockIdx.x % tiles_across) * Across + threadIdx.x % Across;
  return y < height && x < width ? (Index(band / tiles_down) * height + y) * width + x : outside;
}

template <class T>
CUPOLA_DEVICE T from_other_lane(T x, int mask) {
  return T(__shfl_xor_sync(~0u, +x, mask));
}

/// One buffer serves every reduction of a size.
template <int Bytes>
CUPOLA_DEVICE void* team_buffer() {
  __shared__ __align__(8) char buffer[Bytes];
  return buffer;
}

/// Leaves in every member its team's totals. All the block's threads must call it.
template <class Team, auto combine, class T, int N>
CUPOLA_DEVICE void all_reduce(T (&values)[N]) {
  constexpr int kSpan = Team::kSize * Team::kStride;
#pragma unroll
  for (int mask = Team::kStride; mask < kSpan && mask < 32; mask *= 2) {
#pragma unroll
    for (T& value : values) value = combine(value, from_other_lane(value, mask));
  }
  if constexpr (Team::kSize > 1 && kSpan > 32) {
    constexpr int kApart = Team::kStride < 32 ? 32 : Team::kStride;
    T* shared = static_cast<T*>(team_buffer<sizeof(T) * N * Team::kThreads>());
#pragma unroll
    for (int i = 0; i < N; ++i) shared[i * Team::kThreads + threadIdx.x] = values[i];
    __syncthreads();
    const int first = threadIdx.x / kSpan * kSpan + threadIdx.x % kApart;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const T* parts = shared + i * Team::kThreads + first;
      values[i] = parts[0];
#pragma unroll
      for (int part = kApart; part < kSpan; part += kApart)
        values[i] = combine(values[i], parts[part]);
    }
    __syncthreads();
  }
}

/// A thread's running results, one a lane.
template <class T, T (*combine)(T, T), int Lanes>
struct Reduction {
  T lanes[Lanes];

  CUPOLA_DEVICE explicit Reduction(T identity) {
#pragma unroll
    for (T& lane : lanes) lane = identity;
  }

  CUPOLA_DEVICE void take(int lane, T x) { lanes[lane] = combine(lanes[lane], x); }
  CUPOLA_DEVICE void add_product(int lane, T a, T b) { lanes[lane] = ::fma(a, b, lanes[lane]); }

  /// Completes each lane on its own, where lanes are rows.
  template <class Team>
  CUPOLA_DEVICE void share() {
    all_reduce<Team, combine>(lanes);
  }

  /// Completes all lanes as one, where they are columns.
  template <class Team>
  CUPOLA_DEVICE T total() const {
    T all[1] = {lanes[0]};
#pragma unroll
    for (int i = 1; i < Lanes; ++i) all[0] = combine(all[0], lanes[i]);
    all_reduce<Team, combine>(all);
    return all[0];
  }
};
