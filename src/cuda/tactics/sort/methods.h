#pragma once

// The methods of kernels/sort. Each adds the steps that do a Sorting.

#include "plan/emitter.h"

namespace cupola::cuda {

/// As in kernels/sort/keys.cuh. With no rows, its steps launch nothing and take no memory.
struct Sorting {
  DType dtype;
  bool is_descending;
  Expr rows, length, first, count;
  Operand keys = {};
  std::optional<Operand> origins = {}, values = {}, indices = {};

  /// The same where the length is from `shortest` to `longest`, and otherwise with no rows.
  [[nodiscard]] Sorting if_length(int64_t shortest, int64_t longest) const;
  /// How many of the best keys a selection must keep.
  [[nodiscard]] Expr kept() const { return count == 1 ? count : first + count; }
};

/// The threads that work together, and the keys that each holds.
struct Team {
  int threads, items;

  [[nodiscard]] int64_t keys() const { return int64_t{threads} * items; }
};

/// Only a radix sort takes longer rows, as the other methods count in 32 bits.
constexpr int64_t kLongestSelection = int64_t{1} << 31;

/// The longest row that a bitonic network takes, and the most keys that a selection keeps.
int64_t largest_network(DType dtype);

/// A team sorts a row, which it must be able to hold. Both of its numbers are powers of two.
void sort_by_network(const Sorting& sorting, Team team, Emitter& emitter);

/// A block of at least 256 threads takes each tile of a row.
void sort_by_radix(const Sorting& sorting, Team block, Emitter& emitter);

/// A team of a warp or more selects from a row, and is fastest if it holds all of it.
void select_by_team(const Sorting& sorting, Team team, Emitter& emitter);

/// A block selects the best from each part of a row. Returns what is left to do.
[[nodiscard]] Sorting select_from_parts(const Sorting& sorting, Team block, Emitter& emitter);

/// Many blocks find the keys that are kept. Returns what is left to do: to sort them, if several.
[[nodiscard]] std::optional<Sorting> sieve(const Sorting& sorting, int64_t parts, Emitter& emitter);

}  // namespace cupola::cuda
