#pragma once

// Running sums and the like, along the middle axis of [outer, length, inner].

#include "core/pdl.cuh"
#include "core/scalar.cuh"
#include "generic/reduce.cuh"

/// A team walks along each line. At a step, the members that share a warp take one part of it:
/// `Runs` runs each, of `Width` adjacent elements. The order is fixed, so the bits are too.
template <class Team, int Runs, int Width, class T, Wide<T> (*combine)(Wide<T>, Wide<T>)>
CUPOLA_DEVICE void scan(const T* from, T* to, i64 lines, i64 length, i64 inner, Wide<T> identity) {
  using Sum = Wide<T>;
  constexpr int kRoom = Team::kStride < 32 ? 32 / Team::kStride : 1;
  constexpr int kLanes = Team::kSize < kRoom ? Team::kSize : kRoom, kParts = Team::kSize / kLanes;
  __shared__ Sum totals[2][kParts][Team::kThreads / Team::kSize];
  const int lane = Team::member() % kLanes, part = Team::member() / kLanes;
  const int own_lane = threadIdx.x % 32;
  const auto of_lane = [&](Sum x, int other) {
    return Sum(__shfl_sync(~0u, +x, own_lane + (other - lane) * Team::kStride));
  };
  const i64 line = i64(blockIdx.x) * (Team::kThreads / Team::kSize) + Team::slot();
  const i64 start = line / inner * length * inner + line % inner;
  // Spare threads have an empty line, so that all reach every barrier.
  const i64 end = line < lines ? length : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Sum carry = identity;
  for (i64 step = 0, turn = 0; step < length; step += Team::kSize * Runs * Width, turn ^= 1) {
    const auto first_of = [&](int run) {
      return step + ((part * Runs + run) * kLanes + lane) * Width;
    };
    // What lies past the end is read as zero, and goes only into results that are not stored.
    Sum own[Runs][Width];
    CUPOLA_UNROLL for (int run = 0; run < Runs; ++run) {
      load_widened(own[run], from + start + first_of(run) * inner, first_of(run) < end);
    }

    Sum before[Runs], total = identity;
    CUPOLA_UNROLL for (int run = 0; run < Runs; ++run) {
      CUPOLA_UNROLL for (int i = 1; i < Width; ++i) {
        own[run][i] = combine(own[run][i - 1], own[run][i]);
      }
      Sum through = own[run][Width - 1];
      CUPOLA_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
        const Sum earlier = of_lane(through, lane - distance);
        if (lane >= distance) through = combine(earlier, through);
      }
      before[run] = total;
      if constexpr (kLanes > 1) {
        const Sum earlier = of_lane(through, lane - 1);
        if (lane > 0) before[run] = combine(total, earlier);
        through = of_lane(through, kLanes - 1);
      }
      total = combine(total, through);
    }

    Sum before_part = carry;
    if constexpr (kParts > 1) {
      if (lane == 0) totals[turn][part][Team::slot()] = total;
      __syncthreads();
      total = identity;
      CUPOLA_UNROLL for (int other = 0; other < kParts; ++other) {
        if (other == part) before_part = combine(carry, total);
        total = combine(total, totals[turn][other][Team::slot()]);
      }
    }
    carry = combine(carry, total);

    CUPOLA_UNROLL for (int run = 0; run < Runs; ++run) {
      const Sum earlier = combine(before_part, before[run]);
      CUPOLA_UNROLL for (Sum& x : own[run]) x = combine(earlier, x);
      if (first_of(run) < end) store_run(to + start + first_of(run) * inner, own[run]);
    }
  }
}
