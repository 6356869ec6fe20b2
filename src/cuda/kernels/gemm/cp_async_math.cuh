#pragma once

// The two ways to multiply the stages of gemm/cp_async.cuh. A group, which is a warp or a
// warpgroup, takes a rectangle of the block's tile and every kDepthGroups-th pair of chunks.

#include "mma/accumulators.cuh"
#include "mma/stage.cuh"
#include "mma/wgmma.cuh"

namespace cp_async {

/// Which part of the block's work this thread's group has.
template <class Config>
struct Group {
  static constexpr int kThreads = Config::kWarpgroups ? kWarpgroupThreads : 32;
  static constexpr int kRows = Config::kRows / Config::kRowGroups;
  static constexpr int kColumns = Config::kColumns / Config::kColumnGroups;
  static_assert(Config::kThreads ==
                kThreads * Config::kRowGroups * Config::kColumnGroups * Config::kDepthGroups);

  u32 number = uniform_number<kThreads>();
  int row = number % Config::kRowGroups * kRows;
  int column = number / Config::kRowGroups % Config::kColumnGroups * kColumns;
  int share = number / (Config::kRowGroups * Config::kColumnGroups) % Config::kDepthGroups;
};

/// By mma.sync.
template <class Config>
struct WarpMath {
  using Atom = typename Config::Atom;
  /// How many steps may still be reading their stages when multiply() returns.
  static constexpr int kLag = 0;
  static constexpr int kPairs = kStepChunks / 2;

  Group<Config> group;
  Accumulators<Atom, Group<Config>::kRows, Group<Config>::kColumns> sums{group.row, group.column,
                                                                         group.share};

  template <int kSteps>
  CUPOLA_DEVICE void multiply(const Stage<Config::kRows>* left,
                              const Stage<Config::kColumns>* right) {
    CUPOLA_UNROLL for (int i = 0; i < kSteps; ++i) {
      CUPOLA_UNROLL for (int pair = 0; pair < kPairs; pair += Config::kDepthGroups)
          sums.multiply(load(left[i], right[i], pair + group.share));
    }
  }

  /// The whole depth, for a large tile, whose few warps cannot hide each other's waits. Each loads
  /// its operands one pair of chunks ahead, so the block meets, and refill(stage, step) starts,
  /// while there is still something to multiply. Every stage must be on its way already.
  template <class Index, class Refill>
  CUPOLA_DEVICE void pipeline(const Stage<Config::kRows>* left,
                              const Stage<Config::kColumns>* right, Index steps, Refill refill) {
    constexpr int kStages = Config::kStages;
    static_assert(Config::kDepthGroups == 1 && Config::kAhead == kStages);
    wait_for_copies<kStages - 1>();
    __syncthreads();
    auto next = load(left[0], right[0], 0);
    u32 stage = 0;
#pragma unroll 1
    for (Index step = 0; step < steps; ++step) {
      CUPOLA_UNROLL for (int pair = 1; pair <= kPairs; ++pair) {
        const auto operands = next;
        if (pair < kPairs) {
          next = load(left[stage], right[stage], pair);
        } else {
          wait_for_copies<kStages - 2>();
          __syncthreads();
          const u32 spent = stage;
          stage = stage + 1 == kStages ? 0 : stage + 1;
          next = load(left[stage], right[stage], 0);
          refill(spent, step + kStages);
        }
        sums.multiply(operands);
      }
    }
    wait_for_copies();
  }

  CUPOLA_DEVICE auto load(const Stage<Config::kRows>& left, const Stage<Config::kColumns>& right,
                          u32 pair) const {
    const u32 lane = threadIdx.x % 32;
    constexpr u32 kBlockBytes = sizeof(Stage<16>);
    const u32 a =
        shared_address(&left) + place_in_stage(group.row + lane % 16, 2 * pair + lane / 16);
    const u32 b = shared_address(&right) +
                  place_in_stage(group.column + lane / 16 * 8 + lane % 8, 2 * pair + lane / 8 % 2);
    return sums.load(
        [&](int i) { return as_a(to_operands<Atom>(load_matrices(a + i * kBlockBytes))); },
        [&](int j) { return as_pair(to_operands<Atom>(load_matrices(b + j * kBlockBytes))); });
  }

  CUPOLA_DEVICE void finish() {}
};

/// By Config::wgmma(). It reads the stages itself, so nothing can round them.
template <class Config>
struct WarpgroupMath {
  static_assert(Group<Config>::kRows == kWarpgroupRows && !Config::Atom::kRounds);
  static constexpr int kLag = 1;

  Group<Config> group;
  Accumulators<typename Config::Atom, kMmaRows, Group<Config>::kColumns> sums{
      group.row + int(threadIdx.x / 32 % 4 * kMmaRows), group.column, group.share};

  template <int kSteps>
  CUPOLA_DEVICE void multiply(const Stage<Config::kRows>* left,
                              const Stage<Config::kColumns>* right) {
    const u64 a = describe_matrix<128>(shared_address(&left->at[group.row][2 * group.share]));
    const u64 b = describe_matrix<128>(shared_address(&right->at[group.column][2 * group.share]));
    constexpr int kLeft = Config::kRows * kStepChunks, kRight = Config::kColumns * kStepChunks;
    constexpr int kStride = 2 * Config::kDepthGroups;
    if constexpr (Config::Atom::kPromotes) {
      CUPOLA_UNROLL for (int i = 0; i < kSteps; ++i) {
        add_promoted<Config, Group<Config>::kColumns, kStepChunks, kStride>(
            sums.at[0], a + i * kLeft, b + i * kRight);
      }
    } else {
      start_wgmmas(sums.at[0], [&] {
        CUPOLA_UNROLL for (int i = 0; i < kSteps; ++i) {
          CUPOLA_UNROLL for (int chunk = 0; chunk < kStepChunks; chunk += kStride)
              Config::wgmma(sums.at[0], a + i * kLeft + chunk, b + i * kRight + chunk);
        }
      });
      wait_for_wgmmas<kLag>(sums.at[0]);
    }
  }

  CUPOLA_DEVICE void finish() { wait_for_wgmmas<0>(sums.at[0]); }
};

}  // namespace cp_async
