#pragma once

// Sharing a task out among threads.

#include <cstdint>
#include <functional>
#include <vector>

namespace cupola::cpu {

inline int64_t divide_up(int64_t a, int64_t divisor) { return (a + divisor - 1) / divisor; }

/// Calls `body(begin, end)` on ranges that cover [0, count), in parallel if that pays. `cycles` is
/// roughly what one item takes.
void parallel_ranges(int64_t count, int64_t cycles,
                     const std::function<void(int64_t begin, int64_t end)>& body);

/// A block of the result of one of several matrix products.
struct Tile {
  int64_t matrix, row, rows, column, columns;
};

/// Cuts matrix products into tiles: enough for every thread, and otherwise as few as can be, since
/// each tile packs its operands anew.
class Tiling {
 public:
  Tiling(int64_t matrices, int64_t rows, int64_t columns, int64_t depth, int64_t most_rows);

  void for_each(const std::function<void(const Tile&)>& body) const;

 private:
  int64_t matrices_, rows_, columns_, depth_;
  int64_t tile_rows_ = 1, tile_columns_ = 1;
};

/// Memory of this thread's own, until its next call.
template <class T>
T* thread_scratch(int64_t count) {
  thread_local std::vector<T> scratch;
  if (std::ssize(scratch) < count) scratch = std::vector<T>(count);
  return scratch.data();
}

}  // namespace cupola::cpu
