#pragma once

// The cells of a `recurrence`.

#include <algorithm>
#include <array>
#include <string_view>

#include "base/check.h"

namespace cupola {

struct Cell {
  enum class Kind : uint8_t { lstm, gru, rnn_tanh, rnn_relu };

  Kind kind;
  std::string_view name;
  int gates, states;
};

/// Throws Error for an unknown name.
inline const Cell& parse_cell(std::string_view name) {
  using enum Cell::Kind;
  static constexpr std::array<Cell, 4> kCells{{{lstm, "lstm", 4, 2},
                                               {gru, "gru", 3, 1},
                                               {rnn_tanh, "rnn_tanh", 1, 1},
                                               {rnn_relu, "rnn_relu", 1, 1}}};
  const auto* found = std::ranges::find(kCells, name, &Cell::name);
  require<Error>(found != kCells.end(), "unknown cell {:?}", name);
  return *found;
}

}  // namespace cupola
