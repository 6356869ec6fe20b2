#pragma once

// The mma form for a single query, where the blocks that split the keys are a cluster. They leave
// their partial results in the first one's shared memory, and it merges them, which saves a kernel.
// Shared has an `inbox` of f32 with room for the parts of a block's rows.

#include "attention/mma.cuh"
#include "core/barrier.cuh"

namespace attention {

template <class Config, class Epilogue>
CUPOLA_DEVICE void by_cluster(u32 tile, const Arguments<Config>& arguments, Epilogue epilogue) {
  using Partials = attention::Partials<Config>;
  constexpr int kLanes = 2, kRuns = Config::kWidth / Epilogue::kWidth;
  const Work<Config> work(arguments, tile);
  f32* const inbox = dynamic_shared<typename Config::Shared>().inbox;
  const auto first_line = work.place(0).batch;
  arrive_in_cluster();
  wait_for_cluster();  // Until then, the first block may have no shared memory.

  by_mma(tile, arguments, Partials{in_block(0, inbox), Config::kSplit, first_line});
  meet_in_cluster();
  if (work.rank > 0) return;

  // A thread past the end takes the last row, as all must shuffle.
  for (int first = 0; first < work.rows * kRuns; first += Config::kThreads / kLanes) {
    const int number = first + threadIdx.x / kLanes, row = min(number / kRuns, work.rows - 1);
    const Merger<Config, kLanes> merger{first_line + row, number % kRuns, 1, arguments.heads};
    merger.prefetch(epilogue);
    merger.merge(Partials{inbox, Config::kSplit, first_line}, Config::kSafe || arguments.keys == 0,
                 epilogue, row == number / kRuns);
  }
}

}  // namespace attention
