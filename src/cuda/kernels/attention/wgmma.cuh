#pragma once

// Attention on Hopper, for 16-bit floats. To the Config of attention/softmax.cuh it adds:
//   kQuerySlots, kSlots                    the stages for queries, and for keys and for values
//   start_scores, add_scores, add_values   the wgmmas
//
// A block stays on its multiprocessor and takes one Work after another. Each 64 of its queries have
// a consumer warpgroup. Queries, keys and values each have a producer and a ring, whose stages are
// in panels of kPanelColumns columns.
//
// The softmax costs about as much as the products, so the two must overlap. A warpgroup starts a
// tile's scores together with the product of the tile before, even if that one ended another Work.
// The warpgroups do so in turn, and each weighs its scores while the others multiply.

#include "attention/softmax.cuh"
#include "mma/pipeline.cuh"
#include "mma/scheduler.cuh"
#include "mma/staged_store.cuh"

namespace attention {

template <class Config, class Epilogue>
class WgmmaForm {
  using Atom = typename Config::Atom;
  using Work = attention::Work<Config>;
  using Weigher = attention::Weigher<Config, 1>;
  using Normalisers = Run<f32, Weigher::kRows>;
  using Index = typename Config::Index;
  using Shared = typename Config::Shared;
  using ResultPanel = Panel<typename Atom::Left, kMmaRows>;
  using Stencil = typename Weigher::template Stencil<Config::kKeys / kMmaColumns>;

  static constexpr int kQueries = Config::kQueries, kKeys = Config::kKeys;
  static constexpr int kColumns = Config::kColumns, kStep = Atom::kDepth;
  static constexpr int kPanelColumns = ResultPanel::kColumns, kPanelSteps = kPanelColumns / kStep;

  static_assert(kQueries == Config::kWarpgroups * kWarpgroupRows && kKeys % kStep == 0 &&
                kColumns % 16 == 0);
  static_assert(Config::kPacked == 1 && Config::kSplit == 1);

  using Scores = Accumulator[kKeys / kMmaColumns];
  using Sums = Accumulator[1][kColumns / kMmaColumns];

 public:
  CUPOLA_DEVICE WgmmaForm(Worker worker, const Arguments<Config>& arguments,
                          const Epilogue& epilogue)
      : arguments_(arguments), epilogue_(epilogue), scheduler_(worker, Work::count(arguments)) {}

  CUPOLA_DEVICE void run(const TensorMap& queries, const TensorMap& keys, const TensorMap& values) {
    const auto init = [&] {
      shared_.query_ring.init(1, pipeline_.kWarps);
      shared_.key_ring.init(1, pipeline_.kWarps);
      shared_.value_ring.init(1, pipeline_.kWarps);
    };
    pipeline_.open(init, queries, keys, values);
    pipeline_.run([&] { attend(); }, [&] { fetch_queries(queries); },
                  [&] { fetch_tiles<false>(keys, shared_.keys, shared_.key_ring); },
                  [&] { fetch_tiles<true>(values, shared_.values, shared_.value_ring); });
  }

 private:
  CUPOLA_DEVICE Work work_of(u32 round) const {
    Work work(arguments_, scheduler_.tile(round));
    work.keep_to_range();
    return work;
  }

  CUPOLA_DEVICE void fetch_queries(const TensorMap& map) {
    auto producer = pipeline_.template producer<Source::activations>(shared_.query_ring);
#pragma unroll 1
    for (u32 round = 0; scheduler_.has(round); ++round) {
      const Work work = work_of(round);
      fetch(producer, map, shared_.queries, 0, work.head, work.first_row, work.batch);
    }
  }

  template <bool kAreValues, class Stages>
  CUPOLA_DEVICE void fetch_tiles(const TensorMap& map, Stages& stages, Ring<Config::kSlots>& ring) {
    auto producer = pipeline_.template producer<Source::activations>(ring);
#pragma unroll 1
    for (u32 round = 0; scheduler_.has(round); ++round) {
      const Work work = work_of(round);
#pragma unroll 1
      for (u32 key = work.first_key; key < static_cast<u32>(work.keys); key += kKeys) {
        fetch(producer, map, stages, kAreValues ? work.first_column : 0, work.group(), key,
              work.batch);
      }
    }
  }

  template <class AnyProducer, int kStages, int kPanels, int kRows>
  static CUPOLA_DEVICE void fetch(AnyProducer& producer, const TensorMap& map,
                                  Stage<kRows> (&stages)[kStages][kPanels], int column, int head,
                                  int token, int batch) {
    producer.fill(sizeof(stages[0]), [&](u32 stage, const Barrier& landed) {
      CUPOLA_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        map.copy(shared_address(&stages[stage][panel]),
                 {column + panel * kPanelColumns, head, token, batch}, landed);
      }
    });
  }

  CUPOLA_DEVICE void attend() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    pipeline_.start_turns();
    Sums sums;
    u32 round = 0;
#pragma unroll 1
    do {
      const Work work = work_of(round);
      weigher_.start(work, pipeline_.warp() * kMmaRows);
      shared_.query_ring.wait(round);
      if (round == 0) {
        step<Previous::kNone>(work, round, work.first_key, sums);
      } else {
        step<Previous::kOtherWork>(work, round, work.first_key, sums);
      }
#pragma unroll 1
      for (u32 key = work.first_key + kKeys; key < static_cast<u32>(work.keys); key += kKeys) {
        step<Previous::kSameWork>(work, round, key, sums);
      }
    } while (scheduler_.has(++round));

    pipeline_.end_turns();
    multiply_values(sums);
    const Normalisers normalisers = weigher_.end_rows(arguments_.is_safe());
    wait_for_wgmmas<0>(sums[0]);
    store(round - 1, sums, normalisers);
  }

  /// What the tile before belongs to.
  enum class Previous { kNone, kSameWork, kOtherWork };

  /// Finds the weights of the tile that starts at `key`, and applies those of the tile before.
  template <Previous kPrevious>
  CUPOLA_DEVICE void step(const Work& work, u32 round, u32 key, Sums& sums) {
    constexpr bool kHasPrevious = kPrevious != Previous::kNone;
    Scores scores[1];

    shared_.key_ring.wait(index_);
    pipeline_.wait_for_turn();
    multiply_keys(scores[0], round);
    if constexpr (kHasPrevious) multiply_values(sums);
    pipeline_.pass_turn();
    const Stencil stencil(weigher_, work, pipeline_.warp() * kMmaRows, key);
    Normalisers normalisers;
    if constexpr (kPrevious == Previous::kOtherWork)
      normalisers = weigher_.end_rows(arguments_.is_safe());

    wait_for_wgmmas<kHasPrevious>(scores[0]);
    shared_.key_ring.release(index_);
    if (key + kKeys >= static_cast<u32>(work.keys)) shared_.query_ring.release(round);
    stencil.apply(scores);
    if constexpr (kPrevious == Previous::kSameWork) {
      await_values(scores[0], sums);
      pin(weights_);
      if (!weigher_.template weigh_by_old_peaks<Atom>(scores[0], weights_)) {
        weigher_.weigh(scores, false);
        pack(scores[0]);
        weigher_.rescale(sums);
      }
      pin(weights_);
    } else {
      weigher_.weigh(scores, true);
      kHasPrevious ? await_values(scores[0], sums) : pin(scores[0]);
      pack(scores[0]);
      pin(weights_);
      if constexpr (kHasPrevious) store(round - 1, sums, normalisers);
#pragma unroll
      for (int i = 0; i < kColumns / kMmaColumns; ++i) sums[0][i] = {};
    }
    ++index_;
  }

  /// The tile before then has no more need of the weights.
  CUPOLA_DEVICE void await_values(Scores& scores, Sums& sums) {
    pin(scores);
    wait_for_wgmmas<0>(sums[0]);
    shared_.value_ring.release(index_ - 1);
  }

  CUPOLA_DEVICE void pack(const Scores& weights) {
#pragma unroll
    for (int k = 0; k < kKeys / kStep; ++k) weights_[k] = to_fragment<Atom>(&weights[2 * k]);
  }

  CUPOLA_DEVICE void multiply_keys(Scores& scores, u32 round) const {
    const auto& own =
        shared_.queries[round % Config::kQuerySlots][0].at[pipeline_.warpgroup() * kWarpgroupRows];
    const u64 a = describe_matrix<128>(shared_address(&own));
    const u64 b = describe_matrix<128>(shared_address(&shared_.keys[index_ % Config::kSlots]));
    start_wgmmas(scores, [&] {
      Config::start_scores(scores, a, b);
#pragma unroll
      for (int k = 1; k < (Config::kDepth + kStep - 1) / kStep; ++k) {
        const int panel = k / kPanelSteps * kStepChunks, along = k % kPanelSteps * 2;
        Config::add_scores(scores, a + panel * kQueries + along, b + panel * kKeys + along);
      }
    });
  }

  CUPOLA_DEVICE void multiply_values(Sums& sums) {
    const u64 b = describe_matrix<128, 1024, sizeof(Stage<kKeys>)>(
        shared_address(&shared_.values[(index_ - 1) % Config::kSlots]));
    shared_.value_ring.wait(index_ - 1);
    pin(weights_);
    start_wgmmas(sums[0], [&] {
#pragma unroll
      for (int k = 0; k < kKeys / kStep; ++k) {
        Config::add_values(sums[0], weights_[k], b + k * kStep * kStepChunks);
      }
    });
  }

  CUPOLA_DEVICE void store(u32 round, const Sums& sums, const Normalisers& normalisers) {
    const Work work = work_of(round);
    const ResultPanel panel{shared_.panels[pipeline_.warp()]};
    const int top = pipeline_.warp() * kMmaRows;
    CUPOLA_UNROLL for (int left = 0; left < kColumns; left += kPanelColumns) {
      CUPOLA_UNROLL for (int column = 0; column < kPanelColumns && left + column < kColumns;
                         column += 16) {
        Accumulator pair[2];
        CUPOLA_UNROLL for (int i = 0; i < 8; ++i) {
          pair[i / 4].at[i / 2 % 2][i % 2] =
              sums[0][(left + column) / kMmaColumns + i / 4].at[i / 2 % 2][i % 2] *
              normalisers.at[i / 2 % 2];
        }
        panel.write(column, pair);
      }
      panel.meet();
      const auto locate = [&](u32 row, u32 column) {
        const auto at = work.place(top + row);
        const u32 run = (work.first_column + left + column) / Epilogue::kWidth;
        return Spot<Index>{at.batch, at.row, Index(run), work.has_row(top + row)};
      };
      // All of a lane's runs have the same columns.
      constexpr bool kIsWhole = Config::kWidth % kColumns == 0 && kColumns % kPanelColumns == 0;
      if (kIsWhole || left + int(threadIdx.x * Epilogue::kWidth % kPanelColumns) < work.columns) {
        PanelRuns<Index, ResultPanel, Epilogue>(epilogue_, locate).finish(panel);
      }
      panel.meet();
    }
  }

  const Arguments<Config>& arguments_;
  const Epilogue& epilogue_;
  const TileScheduler<TileOrder{.alternates = true}> scheduler_;
  Shared& shared_ = dynamic_shared<Shared>();
  const Pipeline<Config> pipeline_;
  u32 index_ = 0;  ///< How many tiles of keys this block has weighed.
  Weigher weigher_;
  FragmentA weights_[kKeys / kStep];
};

/// The maps are of [batch, token, head, head size], with boxes of one panel. They take the place of
/// the arguments' Heads.
template <class Config, class Epilogue>
CUPOLA_DEVICE void by_wgmma(Worker worker, const Arguments<Config>& arguments,
                            const Epilogue& epilogue, const TensorMap& queries,
                            const TensorMap& keys, const TensorMap& values) {
  WgmmaForm<Config, Epilogue>(worker, arguments, epilogue).run(queries, keys, values);
}

}  // namespace attention
