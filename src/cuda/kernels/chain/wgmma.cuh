#pragma once

// A chain on Hopper. Each of kWarpgroups warpgroups takes 64 rows at a time, and fetches them
// kStages tiles ahead.
//
// A chunk of hidden columns is summed in kPieces pieces, and multiplied into the result in kParts
// parts. If one chunk is all of them, each part is stored as soon as it is summed. Otherwise the
// whole result stays in registers.
//
// The weights stay in shared memory, or with kSlots stream through it for each round, fetched by a
// producer. Warpgroups that wait for the same weights would all leave the tensor cores at once, so
// with kPingPong they use them one after another.
//
// Results leave through panels. After products of eight bits they go straight from the registers to
// the epilogue: the second layer's columns are so ordered that a lane holds kLaneColumns in a row.

#include "chain/common.cuh"
#include "mma/pipeline.cuh"
#include "mma/staged_store.cuh"

namespace chain {

/// Output is the TensorMap of a result that TMA can store as it is, or else an epilogue.
template <class Config, class Hidden, class Result, class Output>
class WgmmaBlock {
  using Atom = typename Config::Atom;
  using Second = typename Config::Second;
  using Sums = typename Atom::Accumulator;
  using Index = typename Config::Index;
  using Tiles = chain::Tiles<Index, kWarpgroupRows, Config::kWarpgroups>;
  using Tile = typename Tiles::Tile;
  using Shared = typename Config::Shared;
  using InputPanel = Panel<typename Atom::Left, kWarpgroupRows, Config::kTransposedInput>;
  using ResultPanel = Panel<typename Atom::Left, kWarpgroupRows, Config::kTransposedResult>;

  static constexpr int kStages = Config::kStages;
  static constexpr int kPiece = Config::kPiece, kPieces = Config::kPieces;
  static constexpr int kPart = Config::kPart, kParts = Config::kParts;
  static constexpr int kChunk = kPiece * kPieces, kChunks = ceil_div(Config::kHidden, kChunk);
  static constexpr bool kStreams = Config::kSlots > 0, kBytes = sizeof(typename Atom::Left) == 1;
  /// A wgmma transposes 16-bit operands only, so the threads have to do it.
  static constexpr bool kHoldsInput = Config::kTransposedInput && !Atom::kTransposes;

  /// A step is four wgmmas deep, and has a slab of weights.
  static constexpr int kStepDepth = 4 * Atom::kDepth;
  static constexpr int kFirstMmas = ceil_div(Config::kDepth, Atom::kDepth);
  static constexpr int kSecondMmas = ceil_div(kChunk, Atom::kDepth);
  static constexpr int kFirstSteps = ceil_div(kFirstMmas, 4),
                       kSecondSteps = ceil_div(kSecondMmas, 4);
  using FirstSlab = Stage<Hidden::kSums * kPiece>;
  using SecondSlab = Stage<kPart>;
  /// Where a chunk's weights start among those that stay, and its second layer's within them.
  static constexpr int kChunkStride = sizeof(Shared::weights[0]);
  static constexpr int kSecondOffset = kPieces * kFirstSteps * sizeof(FirstSlab);

  using Input = Stage<kWarpgroupRows>[kFirstSteps];
  using Activated = FragmentA[kSecondMmas];
  using Part = Sums[kPart / kMmaColumns];

 public:
  struct Maps {
    const TensorMap &input, &first, &second;
  };

  CUPOLA_DEVICE WgmmaBlock(Worker worker, Sizes<Index> sizes, Maps maps, const Output& output)
      : shared_(dynamic_shared<Shared>()),
        maps_(maps),
        output_(output),
        rows_(sizes.rows),
        tiles_(worker, sizes) {}

  CUPOLA_DEVICE void run(const f32* hidden_constants, const f32* result_constants) {
    fetch_constants<Hidden, Config::kThreads>(shared_.hidden, hidden_constants);
    fetch_constants<Result, Config::kThreads>(shared_.result, result_constants);
    commit_copies();
    pipeline_.open([&] {
      shared_.ring.init(1, pipeline_.kWarps);
      for (auto& stages : shared_.landed) {
        for (Barrier& stage : stages) stage.init(1);
      }
    });
    if (!kStreams && threadIdx.x == 0) fetch_weights_once();
    wait_for_copies();
    __syncthreads();
    let_next_kernel_start();
    if constexpr (kStreams) {
      pipeline_.run([&] { work(); }, [&] { stream_weights(); });
    } else {
      pipeline_.run([&] { work(); });
    }
  }

 private:
  /// Calls f(map, bytes, corner) for each slab of a round's weights, in the order of their use.
  template <class Function>
  CUPOLA_DEVICE void for_each_slab(Function f) const {
    const auto slabs = [&](const TensorMap& map, u32 bytes, int count, int steps, int column,
                           int depth) {
      const int height = bytes / (kStepChunks * kChunkBytes);
#pragma unroll 1
      for (int i = 0; i < count * steps; ++i) {
        const int corner[4] = {depth + i % steps * kStepDepth, column + i / steps * height, 0, 0};
        f(map, bytes, corner);
      }
    };
#pragma unroll 1
    for (int start = 0; start < Config::kHidden; start += kChunk) {
      slabs(maps_.first, sizeof(FirstSlab), kPieces, kFirstSteps, Hidden::kSums * start, 0);
      slabs(maps_.second, sizeof(SecondSlab), kParts, kSecondSteps, 0, start);
    }
  }

  /// Weights that stay are all one stage of the ring.
  CUPOLA_DEVICE void fetch_weights_once() {
    auto producer = pipeline_.template producer<Source::weights>(shared_.ring);
    producer.fill(sizeof(Shared::weights), [&](u32, const Barrier& landed) {
      SharedAddress to = shared_address(&shared_.weights);
      for_each_slab([&](const TensorMap& map, u32 bytes, const int (&corner)[4]) {
        map.copy(to, corner, landed);
        to += bytes;
      });
    });
  }

  CUPOLA_DEVICE void stream_weights() {
    auto producer = pipeline_.template producer<Source::weights>(shared_.ring);
    for (u32 rounds = tiles_.rounds(); rounds > 0; --rounds) {
      for_each_slab([&](const TensorMap& map, u32 bytes, const int (&corner)[4]) {
        producer.fill(bytes, [&](u32 slot, const Barrier& landed) {
          map.copy(shared_address(&shared_.weights[slot]), corner, landed);
        });
      });
    }
  }

  CUPOLA_DEVICE void fetch_input(u32 round) {
    if (round >= tiles_.rounds() || !is_leader()) return;
    const Tile tile = tiles_.at(round, warpgroup_);
    Barrier& landed = shared_.landed[warpgroup_][round % kStages];
    landed.arrive_expecting(sizeof(Input));
    CUPOLA_UNROLL for (int step = 0; step < kFirstSteps; ++step) {
      auto& stage = shared_.inputs[warpgroup_][round % kStages][step];
      const int corner[4] = {step * kStepDepth, int(tile.row), int(tile.batch), 0};
      const auto copy = [&](SharedAddress to, const int (&from)[4]) {
        maps_.input.copy(to, from, landed);
      };
      if constexpr (Config::kTransposedInput) {
        InputPanel{stage}.for_each_box(corner, copy);
      } else {
        copy(shared_address(&stage), corner);
      }
    }
  }

  CUPOLA_DEVICE void work() {
    wait_for_previous_kernel();
    for (int round = 0; round < kStages; ++round) fetch_input(round);
    pipeline_.start_turns();
    if constexpr (!kStreams) shared_.ring.wait(0);
#pragma unroll 1
    for (u32 round = 0; round < tiles_.rounds(); ++round) run_tile(round);
    pipeline_.end_turns();
    if constexpr (is_same<Output, TensorMap>) wait_for_stores();
  }

  CUPOLA_DEVICE void run_tile(u32 round) {
    Input& input = shared_.inputs[warpgroup_][round % kStages];
    const auto refill = [&] {
      wait_at<kWarpgroupThreads>(pipeline_.own_barrier());
      fetch_input(round + kStages);
    };
    shared_.landed[warpgroup_][round % kStages].wait(round / kStages);
    FragmentA held[kFirstMmas];
    if constexpr (kHoldsInput) {
      CUPOLA_UNROLL for (int k = 0; k < kFirstMmas; ++k) held[k] =
          InputPanel{input[k / 4]}.read(k % 4 * Atom::kDepth);
      refill();
    }
    const auto make_hidden = [&](int chunk, Activated& activated) {
      CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        Sums sums[Hidden::kSums * kPiece / kMmaColumns];
        first_product(input, held, chunk, piece, sums);
        if (!kHoldsInput && chunk == kChunks - 1 && piece == kPieces - 1) refill();
        activate(sums, chunk, piece, activated);
      }
    };

    Activated activated;
    if constexpr (kChunks == 1) {
      make_hidden(0, activated);
#pragma unroll 1
      for (int part = 0; part < kParts; ++part) {
        Part sums;
        second_product(activated, 0, part, sums);
        store(sums, tiles_.at(round, warpgroup_), part);
      }
    } else {
      Part sums[kParts] = {};
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        make_hidden(chunk, activated);
        CUPOLA_UNROLL for (int part = 0; part < kParts; ++part)
            second_product(activated, chunk, part, sums[part]);
      }
      CUPOLA_UNROLL for (int part = 0; part < kParts; ++part)
          store(sums[part], tiles_.at(round, warpgroup_), part);
    }
  }

  template <int N>
  CUPOLA_DEVICE void first_product(const Input& input, FragmentA (&held)[kFirstMmas], int chunk,
                                   int piece, Sums (&sums)[N]) {
    if constexpr (kHoldsInput) pin(held);
    const auto left = [&](int k) {
      if constexpr (kHoldsInput) {
        return held[k];
      } else {
        return describe_matrix<128>(shared_address(&input)) +
               k / 4 * sizeof(input[0]) / kChunkBytes +
               k % 4 * (Config::kTransposedInput ? Atom::kDepth * kStepChunks : 2);
      }
    };
    const u32 offset = chunk * kChunkStride + piece * kFirstSteps * sizeof(FirstSlab);
    multiply<kFirstMmas, FirstSlab, true>(
        offset, sums, [&](Sums* to, bool starts, int k, u64 right) {
          starts ? Config::start_first(to, left(k), right) : Config::first(to, left(k), right);
        });
  }

  template <int N>
  CUPOLA_DEVICE void activate(const Sums (&sums)[N], int chunk, int piece,
                              Activated& activated) const {
    constexpr int kEights = kPiece / kMmaColumns, kAtOnce = Atom::kDepth / kMmaColumns;
    CUPOLA_UNROLL for (int first = 0; first < kEights; first += kAtOnce) {
      Accumulator values[kAtOnce] = {};
      CUPOLA_UNROLL for (int j = first; j < first + kAtOnce && j < kEights; ++j) {
        const int within = piece * kPiece + j * kMmaColumns;
        const int column = chunk * kChunk + within + fragment_column();
        values[j - first] = apply<Hidden>(shared_.hidden, &sums[j], kEights, column);
        if ((kChunks - 1) * kChunk + within + kMmaColumns > Config::kHidden)
          clear_padding<Config::kHidden>(values[j - first], column);
      }
      activated[(piece * kEights + first) / kAtOnce] = to_fragment<typename Second::Atom>(values);
    }
  }

  CUPOLA_DEVICE void second_product(Activated& activated, int chunk, int part, Part& sums) {
    pin(activated);
    const u32 offset =
        chunk * kChunkStride + kSecondOffset + part * kSecondSteps * sizeof(SecondSlab);
    const auto mma = [&](Sums* to, bool starts, int k, u64 right) {
      starts ? Second::start(to, activated[k], right) : Second::add(to, activated[k], right);
    };
    multiply<kSecondMmas, SecondSlab, kChunks == 1>(offset, sums, mma);
  }

  /// Calls mma(sums, starts, k, weights) for each wgmma of a product, and waits for them. With
  /// kOverwrites the product replaces the sums. Weights that stay in shared memory begin at
  /// `offset`.
  template <int kMmas, class Slab, bool kOverwrites, int N, class Function>
  CUPOLA_DEVICE void multiply(u32 offset, Sums (&sums)[N], Function mma) {
    constexpr int kSteps = ceil_div(kMmas, 4);
    constexpr bool kPromotes = Atom::kPromotes;
    const auto start = [&](Sums(&to)[N], bool overwrites, u32 from, int first, int count) {
      asm volatile("" : "+r"(from));  // Or each descriptor is worked out once, and takes registers.
      const u64 slabs = describe_matrix<128>(shared_address(&shared_.weights) + from);
      start_wgmmas(to, [&] {
        CUPOLA_UNROLL for (int k = 0; k < count && first + k < kMmas; ++k) {
          mma(to, overwrites && k == 0, first + k,
              slabs + k / 4 * sizeof(Slab) / kChunkBytes + k % 4 * 2);
        }
      });
      if (first + count >= kMmas) pipeline_.pass_turn();
    };
    const auto take_step = [&](u32 from, int step) {
      const bool overwrites = kOverwrites && step == 0;
      if constexpr (kPromotes) {
        Sums part[N];
        start(part, true, from, 4 * step, 4);
        wait_for_wgmmas<0>(part);
        CUPOLA_UNROLL for (int i = 0; i < N; ++i) {
          overwrites ? void(sums[i] = part[i]) : promote(sums[i], part[i]);
        }
        pin(sums);  // The next part needs these registers.
      } else {
        start(sums, overwrites, from, 4 * step, 4);
      }
    };
    pipeline_.wait_for_turn();
    if constexpr (kStreams) {
      mainloop<true, kSteps, kPromotes>(shared_.ring, slab_, kSteps, sums, [&](u32 slot, u32 step) {
        return [&, slot, step] { take_step(slot * sizeof(Shared::weights[0]), step); };
      });
      slab_ += kSteps;
    } else if constexpr (kPromotes) {
      CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step)
          take_step(offset + step * sizeof(Slab), step);
    } else {
      start(sums, kOverwrites, offset, 0, kMmas);
    }
    if constexpr (!kPromotes) wait_for_wgmmas<0>(sums);
    if constexpr (kStreams && !kPromotes) shared_.ring.release(slab_ - 1);
  }

  CUPOLA_DEVICE void store(const Part& sums, Tile tile, int part)
    requires kBytes
  {
    constexpr int kRun = Config::kLaneColumns, kWidth = Output::kWidth, kRuns = kRun / kWidth;
    constexpr int kAtOnce = 64 / (4 * kRun);  // So that the latencies of their loads overlap.
    if (tile.is_spare) return;
    const Index row = tile.row + threadIdx.x % kWarpgroupThreads / 32 * kMmaRows + fragment_row();
    const auto column_of = [&](int group) {
      return part * kPart + (4 * group + threadIdx.x % 4) * kRun;
    };
    CUPOLA_UNROLL for (int first = 0; first < kPart / (4 * kRun); first += kAtOnce) {
      const int end = op::min(first + kAtOnce, kPart / (4 * kRun));
      EpilogueRun<Index, Output> runs[kAtOnce][2 * kRuns];
      CUPOLA_UNROLL for (int group = first; group < end; ++group) {
        CUPOLA_UNROLL for (int i = 0; i < 2 * kRuns; ++i) runs[group - first][i].load(
            output_, locate<Config, kWidth, Index>(tile.batch, row + i / kRuns * 8, rows_,
                                                   column_of(group) + i % kRuns * kWidth));
      }
      CUPOLA_UNROLL for (int group = first; group < end; ++group) {
        f32 values[2][kRun];
        CUPOLA_UNROLL for (int j = 0; j < kRun; j += 2) {
          const Accumulator done =
              apply<Result>(shared_.result, &sums[(group * kRun + j) / 2], 0, column_of(group) + j);
          CUPOLA_UNROLL for (int i = 0; i < 4; ++i) values[i / 2][j + i % 2] =
              done.at[i / 2][i % 2];
        }
        CUPOLA_UNROLL for (int i = 0; i < 2 * kRuns; ++i) runs[group - first][i].finish(
            &values[i / kRuns][i % kRuns * kWidth]);
      }
    }
  }

  CUPOLA_DEVICE void store(const Part& sums, Tile tile, int part) {
    if (tile.is_spare) return;
    CUPOLA_UNROLL for (int first = 0; first < kPart; first += ResultPanel::kColumns) {
      const int column = part * kPart + first;
      if (column >= Config::kResultColumns) break;
      const ResultPanel panel{shared_.results[warpgroup_][panels_++ % 2], pipeline_.own_barrier()};
      if constexpr (is_same<Output, TensorMap>) {
        panel.template acquire<2>();
        write(panel, sums, first, column);
        panel.store(output_, {column, int(tile.row), int(tile.batch), 0});
      } else {
        const PanelRuns<Index, ResultPanel, Output> runs(output_, [&](u32 down, u32 across) {
          return locate<Config, Output::kWidth, Index>(tile.batch, tile.row + down, rows_,
                                                       column + across);
        });
        write(panel, sums, first, column);
        panel.meet();
        runs.finish(panel);
      }
    }
  }

  /// Fills a panel from a part's column `first` on, which is the result's `column`.
  CUPOLA_DEVICE void write(const ResultPanel& panel, const Part& sums, int first,
                           int column) const {
    CUPOLA_UNROLL for (int i = 0; i < ResultPanel::kColumns && first + i < kPart; i += 16) {
      Accumulator pair[2] = {};
      CUPOLA_UNROLL for (int j = i; j < i + 16 && first + j < kPart; j += kMmaColumns) {
        pair[j / kMmaColumns % 2] = apply<Result>(shared_.result, &sums[(first + j) / kMmaColumns],
                                                  0, column + j + fragment_column());
      }
      panel.write(i, pair);
    }
  }

  Shared& shared_;
  const Maps maps_;
  const Output& output_;
  const Index rows_;
  const Tiles tiles_;
  const Pipeline<Config> pipeline_;
  const u32 warpgroup_ = pipeline_.warpgroup();
  u32 slab_ = 0, panels_ = 0;  ///< How many of each this thread has been through.
};

}  // namespace chain
