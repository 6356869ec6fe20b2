#include "cpu/tasks/work.h"

#include <algorithm>

#include "base/parallel.h"

namespace cupola::cpu {
namespace {

/// Less work than this is not worth handing to another thread.
constexpr int64_t kLeastCycles = 30'000;
constexpr int64_t kProductsInCycle = 16;

/// The length of a piece: a multiple of `unit`, so that the product's register blocks are full.
int64_t piece_length(int64_t length, int64_t pieces, int64_t unit) {
  return std::min(length, divide_up(length, pieces * unit) * unit);
}

}  // namespace

void parallel_ranges(int64_t count, int64_t cycles,
                     const std::function<void(int64_t begin, int64_t end)>& body) {
  // Several ranges a thread even out the threads' speeds.
  const int64_t most = int64_t{4} * thread_count();
  const int64_t ranges = std::min({count, most, count * cycles / kLeastCycles + 1});
  parallel_for(ranges, [&](int64_t i) { body(count * i / ranges, count * (i + 1) / ranges); });
}

Tiling::Tiling(int64_t matrices, int64_t rows, int64_t columns, int64_t depth, int64_t most_rows)
    : matrices_(matrices), rows_(rows), columns_(columns), depth_(depth) {
  constexpr int64_t kRowUnit = 4, kColumnUnit = 24, kLeastSide = 48;
  if (matrices * rows * columns == 0) return;
  int64_t down = divide_up(rows, most_rows), across = 1;
  const auto is_enough = [&](int64_t tiles) {
    return tiles % thread_count() == 0 || tiles >= int64_t{4} * thread_count() ||
           matrices * rows * columns / tiles * depth < 2 * kLeastCycles * kProductsInCycle;
  };
  while (!is_enough(matrices * down * across) &&
         std::max(rows / down, columns / across) >= 2 * kLeastSide) {
    ++(rows / down > columns / across ? down : across);
  }
  tile_rows_ = piece_length(rows, down, kRowUnit);
  tile_columns_ = piece_length(columns, across, kColumnUnit);
}

void Tiling::for_each(const std::function<void(const Tile&)>& body) const {
  const int64_t down = divide_up(rows_, tile_rows_), across = divide_up(columns_, tile_columns_);
  const int64_t cycles = tile_rows_ * tile_columns_ * depth_ / kProductsInCycle + 100;
  parallel_ranges(matrices_ * down * across, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = i / across % down * tile_rows_, column = i % across * tile_columns_;
      body({i / across / down, row, std::min(tile_rows_, rows_ - row), column,
            std::min(tile_columns_, columns_ - column)});
    }
  });
}

}  // namespace cupola::cpu
