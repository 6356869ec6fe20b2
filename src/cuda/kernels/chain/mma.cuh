#pragma once

// A chain on mma.sync. Each warp takes kRows rows at a time. They go from
// memory straight to its registers, and its results straight back, so shared memory is left to the
// weights. Those stay there, or with kSlots stream through it a chunk at a time.
//
// A lane moves runs of adjacent elements. Along the depth that works because the weights are packed
// in the same order, and along the rows because a warp may hold its rows in any order.

#include "chain/common.cuh"

namespace chain {

/// Input is a factor, as in gemm/cp_async_loader.cuh, and is [depth, rows] with kTransposedInput.
template <class Config, class Input, class Hidden, class Result, class Epilogue>
class MmaBlock {
  using Atom = typename Config::Atom;
  using Second = typename Config::Second::Atom;
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kThreads = Config::kThreads, kSlots = Config::kSlots;
  static constexpr int kChunk = Config::kChunk, kChunks = ceil_div(Config::kHidden, kChunk);
  static constexpr int kFirstSteps = Config::kPaddedDepth / Atom::kDepth;
  static constexpr int kSixteens = ceil_div(Config::kResultColumns, 16);
  static constexpr int kDown = Config::kRows / kMmaRows, kEights = 2 * kDown;
  static constexpr int kWordElements = kChunkElements<T> / 4;
  static constexpr int kTransposedRun = kEights * kWordElements;
  static constexpr bool kStreams = kSlots > 0;

  using Tiles = chain::Tiles<Index, Config::kRows, kThreads / 32>;
  using Tile = typename Tiles::Tile;
  /// The input's matrices: for each chunk of the depth, one for each eight rows.
  using Held = u32[2 * kFirstSteps][kEights];
  /// For 16 columns, which are interleaved.
  using Sixteen = typename Atom::Accumulator[kDown][2];

  using Shared = typename Config::Shared;
  /// The host gives each chunk its room in Shared::weights.
  struct ChunkWeights {
    PackedPair first[kChunk / 16][Hidden::kSums][kFirstSteps];
    PackedPair second[kChunk / Atom::kDepth][kSixteens];
  };
  static_assert(sizeof(ChunkWeights) == sizeof(Shared::weights[0]));
  struct WeightCopies {
    ArrayCopies<kThreads, decltype(ChunkWeights::first)> first;
    ArrayCopies<kThreads, decltype(ChunkWeights::second)> second;

    CUPOLA_DEVICE void land() const { first.land(), second.land(); }
  };

 public:
  struct Weights {
    const u8 *first, *second;
    const f32 *hidden_constants, *result_constants;
  };

  CUPOLA_DEVICE MmaBlock(Worker worker, Sizes<Index> sizes, Weights weights)
      : shared_(dynamic_shared<Shared>()),
        weights_(weights),
        rows_(sizes.rows),
        tiles_(worker, sizes) {}

  CUPOLA_DEVICE void run(const Input& input, const Epilogue& epilogue) {
    fetch_constants<Hidden, kThreads>(shared_.hidden, weights_.hidden_constants);
    fetch_constants<Result, kThreads>(shared_.result, weights_.result_constants);
#pragma unroll 1
    for (int index = 0; index < (kStreams ? kSlots - 1 : kChunks); ++index)
      fetch_weights(index).land();
    wait_for_previous_kernel();
    let_next_kernel_start();

    const u32 warp = uniform_number();
    Held held;
    load(input, tiles_.at(0, warp), held);
    if constexpr (!kStreams) {
      wait_for_copies();
      for (int chunk = 0; chunk < kChunks; ++chunk) round_own_copies(slot(chunk));
      __syncthreads();
    }
#pragma unroll 1
    for (u32 round = 0; round < tiles_.rounds(); ++round) {
      arrange(held);
      Sixteen results[kSixteens] = {};
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if constexpr (kStreams) {
          const u32 index = round * kChunks + chunk;
          wait_for_copies<kSlots - 2>();
          round_own_copies(slot(index % kSlots));
          __syncthreads();
          const WeightCopies next = fetch_weights(index + kSlots - 1);
          add_chunk(held, slot(index % kSlots), chunk, results);
          next.land();
        } else {
          add_chunk(held, slot(chunk), chunk, results);
        }
      }
      if (round + 1 < tiles_.rounds()) load(input, tiles_.at(round + 1, warp), held);
      if (const Tile tile = tiles_.at(round, warp); !tile.is_spare) {
        CUPOLA_UNROLL for (int j = 0; j < kSixteens; ++j) store(results[j], tile, 16 * j, epilogue);
      }
    }
  }

 private:
  /// The tile's row that this lane holds in its matrix number `eight`. Transposed, a lane's words
  /// are then adjacent rows.
  static CUPOLA_DEVICE int row_of(int eight) {
    return fragment_row() / kWordElements * kTransposedRun + eight * kWordElements +
           fragment_row() % kWordElements;
  }
  /// Which run of the tile's rows those are.
  static CUPOLA_DEVICE int transposed_run() {
    return Atom::kTransposes ? threadIdx.x % 4 : fragment_row();
  }

  CUPOLA_DEVICE ChunkWeights& slot(u32 number) const {
    return reinterpret_cast<ChunkWeights*>(shared_.weights)[number];
  }

  CUPOLA_DEVICE WeightCopies fetch_weights(u32 index) {
    WeightCopies copies;
    if (index < tiles_.rounds() * kChunks) {
      auto& [first, second] = slot(index % (kStreams ? kSlots : kChunks));
      copies = {
          start_copying<kThreads>(first, weights_.first + index % kChunks * sizeof(first)),
          start_copying<kThreads>(second, weights_.second + index % kChunks * sizeof(second))};
    }
    commit_copies();
    return copies;
  }

  /// Float32 weights are rounded once, where they land, by the thread that copied them.
  static CUPOLA_DEVICE void round_own_copies(ChunkWeights& chunk) {
    const auto round = [](auto& array) {
      Run<u32, 4>* const runs = reinterpret_cast<Run<u32, 4>*>(&array);
      for (u32 i = threadIdx.x; i < sizeof(array) / kChunkBytes; i += kThreads) {
        Run<u32, 4> run = runs[i];
        CUPOLA_UNROLL for (u32& word : run.at) word = round_to_tf32(__uint_as_float(word));
        runs[i] = run;
      }
    };
    if constexpr (Atom::kRounds) round(chunk.first), round(chunk.second);
  }

  /// The indices must be in range, even where zeros are wanted.
  template <int kWords>
  static CUPOLA_DEVICE Run<u32, kWords> read(const Input& input, Index batch, Index line, Index run,
                                             bool is_inside) {
    Run<u32, kWords> words = {};
    if constexpr (Input::kInMemory) {
      const Located found = input.locate(batch, line, run);
      if (is_inside & found.is_inside)
        words = load_run<kWords>(static_cast<const u32*>(found.address));
    } else {
      Wide<T> values[kWords * kWordElements];
      input.compute(batch, line, run, values);
      CUPOLA_UNROLL for (int i = 0; i < kWords; ++i) {
        if constexpr (is_half<T>) {
          words.at[i] = is_inside ? narrow_pair<T>(values[2 * i], values[2 * i + 1]) : 0;
        } else if constexpr (sizeof(T) == 1) {
          const Wide<T>* const four = values + 4 * i;
          if (is_inside)
            store_run<4>(reinterpret_cast<T*>(&words.at[i]), {four[0], four[1], four[2], four[3]});
        } else {
          words.at[i] = is_inside ? __float_as_uint(values[i]) : 0;
        }
      }
    }
    return words;
  }

  CUPOLA_DEVICE void load(const Input& input, Tile tile, Held& held) const {
    if constexpr (Config::kTransposedInput) {
      const Index run = op::min<Index>(quotient<Index>(tile.row, kTransposedRun) + transposed_run(),
                                       tiles_over(rows_, kTransposedRun) - 1);
      CUPOLA_UNROLL for (int m = 0; m < 2 * kFirstSteps; ++m) {
        const int depth =
            m * kChunkElements<T> + (Atom::kTransposes ? fragment_row() : threadIdx.x % 4);
        const auto words = read<kEights>(input, tile.batch, op::min(depth, Config::kDepth - 1), run,
                                         depth < Config::kDepth);
        CUPOLA_UNROLL for (int i = 0; i < kEights; ++i) held[m][i] = words.at[i];
      }
    } else {
      constexpr int kRuns = ceil_div(Config::kDepth, kChunkElements<T>);
      CUPOLA_UNROLL for (int i = 0; i < kEights; ++i) {
        const Index row = op::min<Index>(tile.row + row_of(i), rows_ - 1);
        CUPOLA_UNROLL for (int m = 0; m < 2 * kFirstSteps; m += 4) {
          const int run = m + threadIdx.x % 4;
          const auto words = read<4>(input, tile.batch, row, op::min(run, kRuns - 1), run < kRuns);
          CUPOLA_UNROLL for (int j = 0; j < 4; ++j) held[m + j][i] = words.at[j];
        }
      }
    }
  }

  /// The rest of loading, which has to wait for the data.
  static CUPOLA_DEVICE void arrange(Held& held) {
    CUPOLA_UNROLL for (auto& matrices : held) {
      CUPOLA_UNROLL for (u32& word : matrices) {
        if constexpr (Atom::kRounds) {
          word = round_to_tf32(__uint_as_float(word));
        } else if constexpr (Config::kTransposedInput) {
          word = transpose_matrix(word);
        }
      }
    }
  }

  template <class Product, class Function>
  static CUPOLA_DEVICE void multiply(Sixteen& sums, Function left, const PackedPair& right) {
    const FragmentPair b = as_pair(right.words());
    CUPOLA_UNROLL for (int i = 0; i < 2 * kDown; ++i)
        Product::mma(&sums[i / 2][i % 2], left(i / 2), b.at[i % 2]);
  }

  CUPOLA_DEVICE void add_chunk(const Held& held, const ChunkWeights& weights, int chunk,
                               Sixteen (&results)[kSixteens]) const {
    Sixteen sums[kChunk / 16][Hidden::kSums] = {};
    CUPOLA_UNROLL for (int k = 0; k < kFirstSteps; ++k) {
      const u32(&low)[kEights] = held[2 * k], (&high)[kEights] = held[2 * k + 1];
      const auto left = [&](int i) {
        return FragmentA{low[2 * i], low[2 * i + 1], high[2 * i], high[2 * i + 1]};
      };
      CUPOLA_UNROLL for (int j = 0; j < kChunk / 16; ++j) {
        CUPOLA_UNROLL for (int s = 0; s < Hidden::kSums; ++s)
            multiply<Atom>(sums[j][s], left, weights.first[j][s][k]);
      }
    }

    // So many blocks of 16 columns make whole steps of the second product.
    constexpr int kAtOnce = ceil_div(Atom::kDepth, 16), kSteps = 16 * kAtOnce / Atom::kDepth;
    CUPOLA_UNROLL for (int first = 0; first < kChunk / 16; first += kAtOnce) {
      Accumulator values[kDown][2 * kAtOnce];
      CUPOLA_UNROLL for (int j = first; j < first + kAtOnce; ++j) {
        CUPOLA_UNROLL for (int i = 0; i < 2 * kDown; ++i) {
          const int column = chunk * kChunk + 16 * j + 2 * fragment_column() + i % 2 * 2;
          Accumulator& value = values[i / 2][2 * (j - first) + i % 2];
          value = apply<Hidden>(shared_.hidden, &sums[j][0][0][0] + i, 2 * kDown, column);
          if ((kChunks - 1) * kChunk + 16 * (j + 1) > Config::kHidden)
            clear_padding<Config::kHidden>(value, column);
        }
      }
      CUPOLA_UNROLL for (int k = 0; k < kSteps; ++k) {
        FragmentA activated[kDown];
        CUPOLA_UNROLL for (int i = 0; i < kDown; ++i) activated[i] =
            to_fragment<Second>(&values[i][k]);
        const int step = first / kAtOnce * kSteps + k;
        CUPOLA_UNROLL for (int n = 0; n < kSixteens; ++n) multiply<Second>(
            results[n], [&](int i) { return activated[i]; }, weights.second[step][n]);
      }
    }
  }

  /// Takes N values that are adjacent in the result through the epilogue.
  template <int N>
  CUPOLA_DEVICE void finish(const f32 (&values)[N], Tile tile, int row, int column,
                            const Epilogue& epilogue) const {
    CUPOLA_UNROLL for (int i = 0; i < N; i += Epilogue::kWidth) {
      EpilogueRun<Index, Epilogue> run;
      run.load(epilogue, locate<Config, Epilogue::kWidth, Index>(
                             tile.batch, tile.row + row + (Config::kTransposedResult ? i : 0),
                             rows_, column + (Config::kTransposedResult ? 0 : i)));
      run.finish(values + i);
    }
  }

  CUPOLA_DEVICE void store(const Sixteen& sums, Tile tile, int first,
                           const Epilogue& epilogue) const {
    const int column = first + 2 * fragment_column();
    Accumulator done[kDown][2];
    CUPOLA_UNROLL for (int i = 0; i < 2 * kDown; ++i) done[i / 2][i % 2] =
        apply<Result>(shared_.result, &sums[i / 2][i % 2], 0, column + i % 2 * 2);
    // This lane's four columns in its row number `eight`.
    const auto at = [&](int eight, int j) { return done[eight / 2][j / 2].at[eight % 2][j % 2]; };

    if constexpr (!Config::kTransposedResult) {
      CUPOLA_UNROLL for (int i = 0; i < kEights; ++i)
          finish({at(i, 0), at(i, 1), at(i, 2), at(i, 3)}, tile, row_of(i), column, epilogue);
    } else {
      CUPOLA_UNROLL for (int j = 0; j < 4; j += kWordElements) {
        f32 values[kTransposedRun];
        CUPOLA_UNROLL for (int i = 0; i < kEights; ++i) {
          if constexpr (Atom::kTransposes) {
            const u32 word = transpose_matrix(narrow_pair<T>(at(i, j), at(i, j + 1)));
            values[2 * i] = widen(T{u16(word)}), values[2 * i + 1] = widen(T{u16(word >> 16)});
          } else {
            values[i] = at(i, j);
          }
        }
        finish(values, tile, transposed_run() * kTransposedRun,
               Atom::kTransposes ? first + interleave(4 * j + fragment_row()) : column + j,
               epilogue);
      }
    }
  }

  Shared& shared_;
  const Weights weights_;
  const Index rows_;
  const Tiles tiles_;
};

}  // namespace chain
