#pragma once

// Means and variances that are taken in parts. Each part is centred on its own mean, so no digits
// cancel however far the values lie from zero.

#include "core/scalar.cuh"

struct alignas(16) GroupMoments {
  f32 count, mean;
  f32 squares;  ///< The sum of the squared distances from the mean.

  /// Of value(0) to value(kCount - 1).
  template <int kCount, class Function>
  static CUPOLA_DEVICE GroupMoments of(Function value) {
    f32 sum = 0, squares = 0;
    CUPOLA_UNROLL for (int i = 0; i < kCount; ++i) sum += value(i);
    const f32 mean = sum / kCount;
    CUPOLA_UNROLL for (int i = 0; i < kCount; ++i) squares += (value(i) - mean) * (value(i) - mean);
    return {kCount, mean, squares};
  }

  /// Chan's update. Either part may be empty.
  CUPOLA_DEVICE void merge(const GroupMoments& other) {
    const f32 share = count > 0 ? other.count * approximate_reciprocal(count + other.count) : 1;
    const f32 apart = other.mean - mean;
    squares += other.squares + (apart * count) * (apart * share);
    mean += apart * share;
    count += other.count;
  }

  CUPOLA_DEVICE GroupMoments of_other_lane(int lanes) const {
    const auto from = [lanes](f32 x) { return __shfl_xor_sync(~0u, x, lanes); };
    return {from(count), from(mean), from(squares)};
  }
};

/// Has a block of kThreads merge get(group, 0) to get(group, parts - 1) in a fixed order, for each
/// of kGroups. One thread then calls put(group, total).
template <int kThreads, int kGroups, class Get, class Put>
CUPOLA_DEVICE void merge_groups(u32 parts, Get get, Put put) {
  constexpr int kTeam = [] {
    int lanes = 32;
    while (lanes > 1 && lanes * kGroups > kThreads) lanes /= 2;
    return lanes;
  }();
#pragma unroll 1
  for (u32 first = 0; first < kGroups; first += kThreads / kTeam) {
    const u32 group = first + threadIdx.x / kTeam, member = threadIdx.x % kTeam;
    GroupMoments total{};
    if (group < kGroups) {
#pragma unroll 4
      for (u32 part = member; part < parts; part += kTeam) total.merge(get(group, part));
    }
    CUPOLA_UNROLL for (int lanes = 1; lanes < kTeam; lanes *= 2) {
      if (lanes < parts) total.merge(total.of_other_lane(lanes));
    }
    if (group < kGroups && member == 0) put(group, total);
  }
}
