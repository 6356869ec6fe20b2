#pragma once

// Two matmuls by weights with scalar work between them, on Hopper. The hidden values never leave
// the registers: a chunk of them is summed, activated, and at once multiplied into the result.
//
// A block stays on its multiprocessor, and each of its kCrews warpgroups takes tiles of 64 rows in
// turn. A further warpgroup starts the copies. The weights stay in shared memory if kSlots holds
// them all, and otherwise stream through it again for each round of tiles.

#include "outlet.cuh"
#include "overlap.cuh"
#include "stage.cuh"
#include "tensor_map.cuh"
#include "wgmma.cuh"

namespace chain {

template <class Index>
struct Sizes {
  Index batches, rows;
};

/// Hidden is an activation, as in depthwise_filter.cuh. With kTurnsInput the input's rows are
/// adjacent in memory. With kTurnsResult the result's are: the epilogue's rows are then its
/// columns.
template <class Config, class Hidden, class Epilogue>
class Block {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  static constexpr int kCrews = Config::kCrews, kStages = Config::kStages, kSlots = Config::kSlots;
  static constexpr int kChunk = Config::kHiddenChunk, kColumns = Config::kColumns;
  static constexpr int kChunks = (Config::kHidden + kChunk - 1) / kChunk;
  static constexpr bool kStreams = kSlots < 2 * kChunks;
  static constexpr int kStepDepth = kStepChunks * kChunkElements<T>;
  static constexpr int kFirstSteps = (Config::kDepth + kStepDepth - 1) / kStepDepth;
  static constexpr int kSecondSteps = (kChunk + kStepDepth - 1) / kStepDepth;
  static constexpr int kTurnedColumns = 16, kTurnedPitch = kMmaRows + 4;

  using Tile = Pixels<Index, 1, kWarpgroupRows>;
  using Results = Sums<kMmaRows, kColumns>;
  using Input = Stage<kWarpgroupRows>[kFirstSteps];
  /// A slot holds one chunk's weights for either product.
  union Slot {
    Stage<kChunk> first[kFirstSteps];
    Stage<kColumns> second[kSecondSteps];
  };
  struct Shared {
    Slot slots[kSlots];
    Input inputs[kCrews][kStages];
    f32 turned[Config::kTurnsResult ? 4 * kCrews : 1][kTurnedColumns][kTurnedPitch];
    u8 vectors[Config::kVectorBytes];
    Ring<kSlots> weights;
    Ring<kStages> tiles[kCrews];
  };

 public:
  CUPOLA_DEVICE explicit Block(Sizes<Index> sizes)
      : shared_(dynamic_shared<Shared, Config::kSharedBytes>()),
        sizes_(sizes),
        tiles_(sizes.batches * tiles_over(sizes.rows, kWarpgroupRows)),
        rounds_((tiles_ - 1 - blockIdx.x * kCrews) / (gridDim.x * kCrews) + 1) {}

  CUPOLA_DEVICE void run(const TensorMap& input, const TensorMap& first, const TensorMap& second,
                         Hidden hidden, Epilogue epilogue) {
    // The tiles stream through the cache, and would push out the biases that each of them needs.
    u8* free = shared_.vectors;
    const auto move_in = [&]<class Element>(const Element*& vector, int bytes) {
      Element* const copy = reinterpret_cast<Element*>(free);
      for (u32 i = threadIdx.x; i < bytes / sizeof(Element); i += Config::kThreads)
        copy[i] = vector[i];
      vector = copy;
      free += (bytes + kChunkBytes - 1) / kChunkBytes * kChunkBytes;
    };
    hidden.for_each_vector(move_in);
    epilogue.for_each_vector(move_in);
    if (threadIdx.x == 0) {
      shared_.weights.init(1, 4 * kCrews);
      for (auto& ring : shared_.tiles) ring.init(1, 4);
      Barrier::publish();
    }
    __syncthreads();
    const u32 warp = uniform_number();
    if (warp < 4 * kCrews) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCrews == 2 ? 232 : 160));
      multiply(warp / 4, hidden, epilogue);
    } else {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCrews == 2 ? 40 : 32));
      if (warp % 4 == 3 && is_elected()) fetch_weights(first, second);
      if (warp % 4 < kCrews && is_elected()) fetch_input(input, warp % 4);
    }
  }

 private:
  /// The crews share the weights, so one with no tile left goes through the motions on the last.
  CUPOLA_DEVICE u32 number_of(u32 round, u32 crew) const {
    return (round * gridDim.x + blockIdx.x) * kCrews + crew;
  }
  CUPOLA_DEVICE Tile tile_at(u32 number) const {
    return {1, sizes_.rows, op::min(number, tiles_ - 1)};
  }

  CUPOLA_DEVICE void fetch_weights(const TensorMap& first, const TensorMap& second) {
    if constexpr (kStreams) wait_for_previous_kernel();
#pragma unroll 1
    for (u32 turn = 0; turn < (kStreams ? rounds_ : 1) * 2 * kChunks; turn += 2) {
      const int start = turn / 2 % kChunks * kChunk;
      Barrier& landed = shared_.weights.claim(turn, sizeof(Slot::first));
      CUPOLA_UNROLL for (int step = 0; step < kFirstSteps; ++step) {
        first.copy(shared_address(&shared_.slots[turn % kSlots].first[step]),
                   {step * kStepDepth, start, 0, 0}, landed);
      }
      Barrier& next = shared_.weights.claim(turn + 1, sizeof(Slot::second));
      CUPOLA_UNROLL for (int step = 0; step < kSecondSteps; ++step) {
        second.copy<false>(shared_address(&shared_.slots[(turn + 1) % kSlots].second[step]),
                           {start + step * kStepDepth, 0, 0, 0, 0}, next);
      }
    }
  }

  CUPOLA_DEVICE void fetch_input(const TensorMap& input, u32 crew) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 round = 0; round < rounds_; ++round) {
      const Tile tile = tile_at(number_of(round, crew));
      Barrier& landed = shared_.tiles[crew].claim(round, sizeof(Input));
      CUPOLA_UNROLL for (int step = 0; step < kFirstSteps; ++step) {
        const int row = tile.x, depth = step * kStepDepth;
        input.copy(shared_address(&shared_.inputs[crew][round % kStages][step]),
                   {Config::kTurnsInput ? row : depth, Config::kTurnsInput ? depth : row,
                    int(tile.image), 0},
                   landed);
      }
    }
  }

  CUPOLA_DEVICE void multiply(u32 crew, const Hidden& hidden, const Epilogue& epilogue) {
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (u32 round = 0; round < rounds_; ++round) {
      Results results{int(threadIdx.x / 32 % 4 * kMmaRows), 0, 0};
      shared_.tiles[crew].wait(round);
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const u32 turn = 2 * ((kStreams ? round * kChunks : 0) + chunk);
        FragmentA activated[kChunk / 16];
        first_product(shared_.inputs[crew][round % kStages], chunk, turn, hidden, activated, [&] {
          if (chunk == kChunks - 1) shared_.tiles[crew].release(round);
        });
        second_product(activated, turn + 1, results);
      }
      if (number_of(round, crew) < tiles_)
        store(results, tile_at(number_of(round, crew)), epilogue);
    }
  }

  /// Calls `done` as soon as the input has been read.
  template <class Function>
  CUPOLA_DEVICE void first_product(const Input& input, int chunk, u32 turn, const Hidden& hidden,
                                   FragmentA (&activated)[kChunk / 16], Function done) {
    const auto activation = [&](int eight) {
      Hidden own = hidden;
      const int column = chunk * kChunk + 8 * eight + fragment_column();
      own.prefetch((Config::kHidden % kChunk == 0 ? column : op::min(column, Config::kHidden - 2)) /
                   2);
      return own;
    };
    Accumulator sums[kChunk / 8];
    CUPOLA_UNROLL for (int j = 0; j < kChunk / 8; ++j) {
      const Hidden own = activation(j);
      sums[j] = {own.start(0), own.start(1), own.start(0), own.start(1)};
    }

    const u64 a = describe_matrix<128>(shared_address(&input));
    const u64 b = describe_matrix<128>(shared_address(&shared_.slots[turn % kSlots]));
    shared_.weights.wait(turn);
    start_products(sums, [&] {
      CUPOLA_UNROLL for (int k = 0; k < (Config::kDepth + 15) / 16; ++k) {
        const int along = k % 4 * (Config::kTurnsInput ? 16 * kStepChunks : 2);
        Config::first(sums, a + k / 4 * kWarpgroupRows * kStepChunks + along,
                      b + k / 4 * kChunk * kStepChunks + k % 4 * 2);
      }
    });
    wait_for_products<0>(sums);
    if constexpr (kStreams) shared_.weights.release(turn);
    done();

    CUPOLA_UNROLL for (int j = 0; j < kChunk / 8; ++j) {
      Hidden own = activation(j);
      CUPOLA_UNROLL for (auto& pair : sums[j].at) own.apply(pair);
    }
    CUPOLA_UNROLL for (int k = 0; k < kChunk / 16; ++k) activated[k] = to_fragment<T>(&sums[2 * k]);
  }

  CUPOLA_DEVICE void second_product(FragmentA (&activated)[kChunk / 16], u32 turn,
                                    Results& results) {
    const u64 b = describe_matrix<128>(shared_address(&shared_.slots[turn % kSlots]));
    shared_.weights.wait(turn);
    CUPOLA_UNROLL for (auto& [words] : activated) {
      asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
    }
    start_products(results.at[0], [&] {
      CUPOLA_UNROLL for (int k = 0; k < kChunk / 16; ++k) Config::second(
          results.at[0], activated[k], b + k / 4 * kColumns * kStepChunks + k % 4 * 2);
    });
    wait_for_products<0>(results.at[0]);
    if constexpr (kStreams) shared_.weights.release(turn);
  }

  CUPOLA_DEVICE void store(const Results& results, const Tile& tile, const Epilogue& epilogue) {
    if constexpr (Config::kTurnsResult) {
      store_turned(results, tile, epilogue);
    } else {
      using Direct = Outlet<Config, Epilogue, Tile, Results>;
      typename Direct::Inbox unused;
      Direct outlet(epilogue, {tile, 0, 0, Config::kResultColumns, 0}, results, unused);
      outlet.load();
      outlet.finish(results);
    }
  }

  /// Each warp transposes its own rows, so that a lane has eight of them for one column.
  CUPOLA_DEVICE void store_turned(const Results& results, const Tile& tile,
                                  const Epilogue& epilogue) {
    static_assert(Epilogue::kWidth == 8);
    auto& turned = shared_.turned[threadIdx.x / 32];
    const u32 own = threadIdx.x % 32 / 2, half = threadIdx.x % 2 * 8;
    const Index row = tile.x + results.row + half;
    const Index run = quotient<Index>(op::min<Index>(row, sizes_.rows - 8), 8);
    Epilogue runs[kColumns / kTurnedColumns];
    CUPOLA_UNROLL for (int j = 0; j < kColumns / kTurnedColumns; ++j) {
      const Index column = op::min<Index>(j * kTurnedColumns + own, Config::kResultColumns - 1);
      (runs[j] = epilogue).prefetch(tile.image, column, run);
      runs[j].load(tile.image, column, run);
    }
    CUPOLA_UNROLL for (int j = 0; j < kColumns / kTurnedColumns; ++j) {
      CUPOLA_UNROLL for (int i = 0; i < 2; ++i) {
        const Run<f32, 4> four = results.four(i, j);
        CUPOLA_UNROLL for (int c = 0; c < 4; ++c)
            turned[2 * fragment_column() + c][8 * i + fragment_row()] = four.at[c];
      }
      __syncwarp();
      const Run<f32, 8> eight = load_run<8>(&turned[own][half]);
      __syncwarp();
      const Index column = j * kTurnedColumns + own;
      if (row < sizes_.rows && column < Config::kResultColumns) {
        runs[j].finish(tile.image, column, run, eight.at, nullptr);
      }
    }
  }

  Shared& shared_;
  const Sizes<Index> sizes_;
  const u32 tiles_, rounds_;
};

}  // namespace chain
