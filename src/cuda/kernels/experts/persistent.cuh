#pragma once

// A routed product of many rows, on Hopper's TMA and wgmma.
//
// A block stays on its multiprocessor and takes one tile after another. A warpgroup gathers the
// tile's rows by cp.async, from a functor as in experts/product.cuh, and has TMA bring the expert's
// weights. The consumers either share each tile, or with kPingPong have tiles of their own.

#include "experts/routing.cuh"
#include "mma/epilogue.cuh"
#include "mma/pipeline.cuh"

namespace experts {

/// The `weights` have the axes (depth, column, expert), or with Config::kIsTransposed (column,
/// depth, expert). An expert out of range so reads zeros.
template <class Config, class Input, class Epilogue>
class Block {
  using Index = typename Config::Index;
  using Shared = typename Config::Shared;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kChunk = kChunkElements<typename Config::Element>;
  static constexpr int kStep = kStepChunks * kChunk, kSteps = (Config::kDepth + kStep - 1) / kStep;
  static constexpr int kTilesAtOnce = Config::kPingPong ? Config::kWarpgroups : 1;
  /// A consumer's blocks of 64 rows.
  static constexpr int kDown = kRows * kTilesAtOnce / Config::kWarpgroups / kWarpgroupRows;
  using Sums = Accumulator[kDown * kColumns / kMmaColumns];

 public:
  CUPOLA_DEVICE Block(Worker worker, const Listing& listing)
      : shared_(dynamic_shared<Shared>()), worker_(worker), listing_(listing) {}

  CUPOLA_DEVICE void run(const TensorMap& weights, const Input& input, const Epilogue& epilogue,
                         i32* fault, Trigger trigger) {
    const auto init = [&] {
      shared_.ring.init(WarpgroupCopy::kArrivals, pipeline_.kWarps / kTilesAtOnce);
    };
    pipeline_.open(init, weights);
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
    shares_ = *listing_.count;
    pipeline_.run([&] { multiply(epilogue, fault, trigger); }, [&] { fetch(input, weights); });
  }

 private:
  struct Work {
    Index expert, first, count, column;
  };

  CUPOLA_DEVICE u32 tile(u32 round) const { return round * worker_.count + worker_.number; }
  CUPOLA_DEVICE bool has(u32 round) const { return tile(round) < shares_ * kSlicesOf<Config>; }

  /// Callers ask a round early, which hides the load.
  CUPOLA_DEVICE Work work_in(u32 round) const {
    if (!has(round)) return {};
    const auto [slice, number] = cell_of<Config>(tile(round), shares_);
    const Share share = listing_.shares[number];
    return {Index(share.expert), Index(share.first), Index(share.count), Index(slice) * kColumns};
  }

  /// The row at a place in the tile, or -1.
  CUPOLA_DEVICE Index row_at(const Work& work, int place) const {
    return place < work.count ? listing_.rows[work.first + place] : -1;
  }

  CUPOLA_DEVICE void fetch(const Input& input, const TensorMap& weights) {
    constexpr int kAtOnce = kWarpgroupThreads / kStepChunks, kPasses = kRows / kAtOnce;
    constexpr Index kChunks = (Config::kDepth + kChunk - 1) / kChunk;
    const u32 slot = threadIdx.x % kWarpgroupThreads / kStepChunks, own = threadIdx.x % kStepChunks;
    auto producer = pipeline_.template producer<Source::activations>(shared_.ring);
    Work next = work_in(0);
#pragma unroll 1
    for (u32 round = 0; has(round); ++round) {
      const Work work = next;
      next = work_in(round + 1);
      Index rows[kPasses];
      CUPOLA_UNROLL for (int i = 0; i < kPasses; ++i) rows[i] = row_at(work, i * kAtOnce + slot);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        producer.fill(sizeof(Shared::right[0]), [&](u32 stage, const Barrier& landed) {
          if (WarpgroupCopy::is_first()) copy_weights(weights, work, step, stage, landed);
          const SharedAddress to = shared_address(&shared_.left[stage]) + place_in_stage(slot, own);
          const Index chunk = step * kStepChunks + own;
          CUPOLA_UNROLL for (int i = 0; i < kPasses; ++i) {
            const Located found = input.locate(0, rows[i], chunk);
            copy_async(to + i * sizeof(Stage<kAtOnce>), found.address,
                       rows[i] >= 0 & chunk < kChunks & found.is_inside);
          }
        });
      }
    }
    commit_copies();
    wait_for_copies();
  }

  CUPOLA_DEVICE void copy_weights(const TensorMap& weights, const Work& work, int step, u32 stage,
                                  const Barrier& landed) const {
    const SharedAddress to = shared_address(&shared_.right[stage]);
    const int column = work.column, expert = work.expert;
    if constexpr (Config::kIsTransposed) {
      CUPOLA_UNROLL for (int i = 0; i < kColumns / kStep; ++i) {
        weights.copy(to + i * sizeof(Stage<kStep>), {column + i * kStep, step * kStep, expert, 0},
                     landed);
      }
    } else {
      weights.copy(to, {step * kStep, column, expert, 0}, landed);
    }
  }

  CUPOLA_DEVICE void multiply(const Epilogue& epilogue, i32* fault, Trigger trigger) {
    const u32 warpgroup = pipeline_.warpgroup(), first_round = warpgroup % kTilesAtOnce;
    const u32 top = warpgroup / kTilesAtOnce * kDown * kWarpgroupRows;
    const u32 place = top + pipeline_.warp() % 4 * kMmaRows + fragment_row();
    Work next = work_in(first_round);
#pragma unroll 1
    for (u32 round = first_round; has(round); round += kTilesAtOnce) {
      const Work work = next;
      next = work_in(round + kTilesAtOnce);
      Index rows[2 * kDown];
      CUPOLA_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
        rows[i] = row_at(work, place + i / 2 * kWarpgroupRows + i % 2 * 8);
      }
      Sums sums = {};
      if (round > 0) pipeline_.wait_for_turn();
      mainloop(shared_.ring, round * kSteps, kSteps, sums, [&](u32 stage, u32) {
        const u64 left = describe_matrix<128>(shared_address(&shared_.left[stage].at[top]));
        const u64 right =
            describe_matrix<128, 1024, sizeof(Stage<kStep>)>(shared_address(&shared_.right[stage]));
        return [&sums, left, right] { start_step(sums, left, right); };
      });
      has(round + 1) ? pipeline_.pass_turn() : trigger.reach(Trigger::kAfterLoad);
      wait_for_wgmmas<0>(sums);
      shared_.ring.release((round + 1) * kSteps - 1);

      const bool is_faulty = work.expert == Config::kExperts;
      if (is_faulty) *fault = 1;
      unrolled<2 * kDown>([&](int i) {
        store_row(epilogue, &sums[i / 2 * kColumns / kMmaColumns], i % 2, rows[i], work.column,
                  is_faulty);
      });
    }
    trigger.reach(Trigger::kAfterMath);
  }

  static CUPOLA_DEVICE void start_step(Sums& sums, u64 left, u64 right) {
    // From one chunk of the depth to the next, in the weights.
    constexpr int kOnward = Config::kIsTransposed ? kChunk * kStepChunks : 1;
    fence_async_proxy();  // For the rows, which TMA did not bring.
    start_wgmmas(sums, [&] {
      CUPOLA_UNROLL for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
        CUPOLA_UNROLL for (int i = 0; i < kDown; ++i) {
          Config::wgmma(sums + i * kColumns / kMmaColumns,
                        left + i * kWarpgroupRows * kStepChunks + chunk, right + chunk * kOnward);
        }
      }
    });
  }

  /// Stores one of a lane's two rows of some `sums`. Neighbouring lanes first trade a pair of each
  /// 16 columns, so that each has a run of four, and a store fills whole sectors.
  static CUPOLA_DEVICE void store_row(const Epilogue& epilogue, const Accumulator* sums, int half,
                                      Index row, Index first_column, bool is_faulty) {
    constexpr int kWidth = Epilogue::kWidth;
    const bool is_odd = threadIdx.x % 2 != 0;
    const Index own = first_column + is_odd * kMmaColumns + (fragment_column() & 4);
    unrolled<kColumns / 16>([&](int j) {
      f32 four[4];
      CUPOLA_UNROLL for (int i = 0; i < 2; ++i) {
        const f32 low = sums[2 * j].at[half][i], high = sums[2 * j + 1].at[half][i];
        const f32 traded = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
        four[i] = is_faulty ? not_a_number() : is_odd ? traded : low;
        four[2 + i] = is_faulty ? not_a_number() : is_odd ? high : traded;
      }
      CUPOLA_UNROLL for (int i = 0; i < 4; i += kWidth) {
        const Index column = own + 16 * j + i;
        EpilogueRun<Index, Epilogue> run;
        run.load(epilogue, {0, row, column / kWidth, row >= 0 && column < Config::kWidth});
        run.finish(four + i);
      }
    });
  }

  Shared& shared_;
  const Worker worker_;
  const Listing listing_;
  const Pipeline<Config, WarpgroupCopy> pipeline_;
  u32 shares_;
};

}  // namespace experts
