#pragma once

// Large matmuls and convolutions by weights, on Hopper's TMA and wgmma.
//
// A block stays on its multiprocessor and takes one tile after another. One producer brings rows
// and another weights, so the next tile arrives while this one ends. The consumers either share
// each tile, or with kPingPong have tiles of their own.
//
// With kResident a block keeps to one slice of the columns, whose weights it fetches once. A stage
// may then be a patch that serves all the taps kDown by kAlong, as in gemm/tma.cuh. Otherwise the
// two blocks of a cluster may take turns to fetch the weights for both.
//
// Two inputs add to the same sums, unless their scales differ. Those of the steps from kFirstSteps
// on are then the epilogue's partner.

#include "gemm/persistent_norm.cuh"
#include "gemm/persistent_relay.cuh"
#include "mma/pipeline.cuh"

namespace persistent {

/// `Next` is a Layer for gemm/persistent_relay.cuh, or NoLayer. `Norm` is for
/// gemm/persistent_norm.cuh.
template <class Layer, class Next, class Norm>
class Block {
  using Config = typename Layer::Config;
  using Index = typename Config::Index;
  using Shared = typename Config::Shared;
  using Results = PanelStore<Layer>;
  using Accumulator = typename Results::Accumulator;
  static constexpr int kCluster = Config::kCluster, kSteps = Config::kSteps;
  /// Of a row in a stage. With fewer than 128, one step has all the channels.
  static constexpr int kStepBytes = Config::kStepBytes, kChunks = kStepBytes / kChunkBytes;
  static constexpr bool kPingPong = Config::kPingPong, kResident = Config::kResident;
  static constexpr bool kHasResidual = Config::kHasResidual, kRelays = !is_same<Next, NoLayer>;
  /// Scales and biases in float32 take as long to load as a shallow tile of bytes to multiply.
  static constexpr bool kKeepsVectors =
      sizeof(typename Config::Element) == 1 && kResident && Config::kPrefetchesEarly && !kRelays &&
      Config::kPanelsAhead * Layer::kPanelColumns == Config::kColumns;
  static constexpr int kFirstSteps = Config::kFirstSteps;
  /// The filters in a stage, and their columns.
  static constexpr int kFilters = kFirstSteps > 0 ? 1 : Layer::kLayers;
  static constexpr int kColumns = kFilters * Config::kColumns;
  static constexpr bool kPromotes = Config::Atom::kPromotes;
  static constexpr int kTilesAtOnce = kPingPong ? Config::kWarpgroups : 1;

  static constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr int kTaps = kDown.taps * kAlong.taps;
  static constexpr int kPatchWidth = kAlong.reach(Config::kTileWidth);
  static constexpr int kPatchRows = kDown.reach(Config::kTileHeight) * kPatchWidth;
  /// How far apart in a stage each eight rows of the sums start.
  static constexpr int kGroupRows = Config::kTileHeight == 1 ? 8 : kPatchWidth;
  static_assert(kResident || kTaps == 1);

 public:
  CUPOLA_DEVICE Block(Worker worker, const Layer& layer, const Next& next, const Norm& norm,
                      Sizes<Index> sizes, bool backwards)
      : shared_(dynamic_shared<Shared>()),
        layer_(layer),
        next_(next),
        norm_(norm),
        sizes_(sizes),
        tiles_(worker, sizes, backwards) {}

  /// The depth runs through each of the `inputs` in turn, which are Boxes or Taps.
  template <class... Inputs>
  CUPOLA_DEVICE void run(Trigger trigger, const Inputs&... inputs) {
    const auto init = [&] {
      shared_.ring.init(kResident ? 1 : 2, pipeline_.kWarps / kTilesAtOnce);
      shared_.weights_landed.init(1);
      for (Barrier& landed : shared_.residuals_landed) landed.init(1);
    };
    pipeline_.open(init, inputs.map..., layer_, next_);
    if constexpr (kCluster > 1) arrive_in_cluster(), wait_for_cluster();
    pipeline_.run([&] { multiply(trigger); }, [&] { fetch_rows(inputs...); },
                  [&] { kResident ? fetch_weights_once() : fetch_weights(); });
  }

 private:
  template <class... Inputs>
  CUPOLA_DEVICE void fetch_rows(const Inputs&... inputs) {
    auto producer = pipeline_.template producer<Source::activations>(shared_.ring);
    const auto fill = [&](auto copy) {
      producer.fill(kPatchRows * kStepBytes, [&](u32 stage, const Barrier& landed) {
        copy(shared_address(&shared_.left[stage]), landed);
      });
    };
#pragma unroll 1
    for (u32 round = 0; tiles_.has(round); ++round) {
      const Place tile = tiles_.at(round);
      (inputs.fetch(tile, fill), ...);
    }
    producer.finish();
  }

  template <bool kForPair>
  CUPOLA_DEVICE void copy_weights(u32 stage, int step, const Place& tile, const Barrier& landed) {
    const int at[] = {step * kChunks * kChunkElements<typename Config::Atom::Right>, 0, 0, 0,
                      int(u32(tile.column) / Layer::kPanelColumns)};
    CUPOLA_UNROLL for (int i = 0; i < kFilters; ++i) {
      const TensorMap& map = i == 0 ? layer_.filter : *layer_.partner;
      const SharedAddress to =
          shared_address(&shared_.right[stage]) + i * Config::kColumns * kStepBytes;
      kForPair ? map.copy_to_pair(to, at, landed) : map.copy<false>(to, at, landed);
    }
  }

  CUPOLA_DEVICE void fetch_weights_once() {
    Barrier& landed = shared_.weights_landed;
    u32 bytes = sizeof(Shared::right);
    if constexpr (kRelays) bytes += sizeof(shared_.relay_weights);
    landed.arrive_expecting(bytes);
#pragma unroll 1
    for (int step = 0; step < kTaps * kSteps; ++step)
      copy_weights<false>(step, step, tiles_.at(0), landed);
    if constexpr (kRelays) fetch_relay(next_, shared_, landed);
  }

  CUPOLA_DEVICE void fetch_weights() {
    auto producer = pipeline_.template producer<Source::weights>(shared_.ring);
#pragma unroll 1
    for (u32 round = 0; tiles_.has(round); ++round) {
      const Place tile = tiles_.at(round);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        producer.fill(sizeof(Shared::right[0]), [&](u32 stage, const Barrier& landed) {
          if (producer.index() % kCluster == tiles_.rank())
            copy_weights<kCluster == 2>(stage, step, tile, landed);
        });
      }
    }
  }

  CUPOLA_DEVICE void multiply(Trigger trigger) {
    const u32 warp = pipeline_.warp(), warpgroup = pipeline_.warpgroup();
    const u32 first_row = kPingPong ? 0 : warpgroup * Config::kConsumerRows;
    Barrier& residual = shared_.residuals_landed[warp];
    Results results(layer_, sizes_, shared_.panels[warp]);
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
    if constexpr (kResident) shared_.weights_landed.wait();
#pragma unroll 1
    for (u32 round = kPingPong ? warpgroup : 0; tiles_.has(round); round += kTilesAtOnce) {
      const Place corner = tiles_.at(round).template below<Config>(first_row + warp % 4 * kMmaRows);
      results.move_to(corner, kKeepsVectors && round >= kTilesAtOnce);
      TileNorm<Layer, Norm> folded(norm_, results, corner);
      typename Results::WarpSums sums = {};
      if constexpr (kPingPong && kHasResidual) results.fetch_residual(residual);
      if (round > 0) pipeline_.wait_for_turn();

      // Starts the steps [begin, end) of the product whose sums are at `own`.
      const auto start = [&](int begin, int end, Accumulator* own) {
        const auto prepare = [&](u32 stage, u32 step) {
          const u64 left = describe_matrix<kStepBytes, kStepBytes * kGroupRows>(shared_address(
              shared_.left[stage].at[first_row / 8 * kGroupRows * kChunks / kStepChunks]));
          const u64 right = describe_matrix<kStepBytes>(
              shared_address(&shared_.right[kResident ? begin + step : stage]));
          return [&, left, right, step] {
            multiply_taps(sums, own, left, right);
            if constexpr (kHasResidual && !kPingPong) {
              // By now the last tile's stores have left the panels.
              if (begin + step == op::min(kSteps / 2, 2)) results.fetch_residual(residual);
            }
          };
        };
        mainloop<true, 1, kPromotes>(shared_.ring, round * kSteps + begin, end - begin, sums,
                                     prepare);
      };
      const auto await = [&](int end) {
        if constexpr (!kPromotes) {
          wait_for_wgmmas<0>(sums);
          shared_.ring.release(round * kSteps + end - 1);
        }
      };
      if constexpr (kFirstSteps > 0) start(0, kFirstSteps, sums), await(kFirstSteps);
      start(kFirstSteps, kSteps, sums + (kFirstSteps > 0 ? Config::kColumns / kMmaColumns : 0));
      tiles_.has(round + 1) ? pipeline_.pass_turn() : trigger.reach(Trigger::kAfterLoad);
      folded.merge();
      await(kSteps);

      if constexpr (kHasResidual) residual.wait(round / kTilesAtOnce);
      if constexpr (kRelays) {
        relay(next_, shared_, sizes_, corner, warp, [&](auto keep) { results.finish(sums, keep); });
      } else if constexpr (kFolds<Norm>) {
        folded.correct(sums);
        results.finish(sums, kKeepNothing, [&](int i, int half) { return folded.scale(i, half); });
      } else if constexpr (kMeasures<Norm>) {
        TileMeasure<Layer, Norm> measure;
        results.finish(sums, [&](int i, int j, const auto& values) { measure.add(i, j, values); });
        measure.store(norm_, results, corner);
      } else {
        results.finish(sums, kKeepNothing);
      }
    }
    trigger.reach(Trigger::kAfterMath);
    wait_for_stores();
  }

  /// Starts a step's products, or if they are promoted does them, for the `own` of all the `sums`.
  static CUPOLA_DEVICE void multiply_taps(typename Results::WarpSums& sums, Accumulator* own,
                                          u64 left, u64 right) {
    // Calls f(sums, left, right) for each tap, stride-th chunk, and block of the sums.
    const auto for_blocks = [&](int stride, auto f) {
      CUPOLA_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        const int row =
            tap / kAlong.taps * kDown.dilation * kPatchWidth + tap % kAlong.taps * kAlong.dilation;
        CUPOLA_UNROLL for (int chunk = 0; chunk < kChunks; chunk += stride) {
          CUPOLA_UNROLL for (int i = 0; i < Config::kConsumerRows / kWarpgroupRows; ++i) {
            CUPOLA_UNROLL for (int column = 0; column < kColumns; column += Config::kWgmmaColumns) {
              f(own + (i * Layer::kSumColumns + column) / kMmaColumns,
                left + (row + 8 * i * kGroupRows) * kChunks + chunk,
                right + (tap * kSteps * kColumns + column) * kChunks + chunk);
            }
          }
        }
      }
    };
    if constexpr (kPromotes) {
      for_blocks(kChunks, [](Accumulator* c, u64 a, u64 b) {
        add_promoted<Config, Config::kWgmmaColumns, kChunks>(c, a, b);
      });
    } else {
      start_wgmmas(sums, [&] {
        for_blocks(2, [](Accumulator* c, u64 a, u64 b) { Config::wgmma(c, a, b); });
      });
    }
  }

  Shared& shared_;
  const Layer& layer_;
  const Next& next_;
  const Norm& norm_;
  const Sizes<Index> sizes_;
  const Tiles<Config> tiles_;
  const Pipeline<Config> pipeline_;
};

}  // namespace persistent
