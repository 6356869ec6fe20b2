#pragma once

// Which rows of the weights a block must have, so that it can finish some results alone.

#include "cuda/jit/functor.h"

namespace cupola::cuda::gemv {

/// The column of a product that a column of some results reads, as a formula in the index `column`.
struct Tap {
  Value product;
  Expr line;

  bool operator==(const Tap&) const = default;
};

/// Stores one element of an output for each row and column.
struct Result {
  Value output;
  Subgraph subgraph;
  Program program;
  /// The instructions that read the products, each with its tap. A load that its guards always
  /// leave at zero has none.
  std::map<int, std::optional<Tap>> sums;
  /// Those that read the sum of the squares in their head.
  std::set<int> squares = {};
  /// If it has only some of its member's columns: the first of them.
  std::optional<int64_t> first = {};
};

/// The results that have the same taps, and so the same blocks.
struct Member {
  int64_t columns;
  std::vector<Tap> taps;
  std::vector<Result> results;
  /// If they take an RMS norm of each head, its lines. Those belong to adjacent columns.
  int64_t head = 0;

  /// How many rows of weights it reads.
  [[nodiscard]] int64_t lines() const { return columns * std::ssize(taps); }
};

/// None unless each of the `outputs` has the `rows` of the `products`, and reads a few of their
/// columns for each of its own. Where two of its columns read each other's, as in a rotary
/// embedding, they become two results for one column. They may read their head's sum of squares
/// too.
std::vector<Member> find_members(const Problem& problem, const Emitter& emitter,
                                 const Values& products, const Values& outputs, Expr rows);

/// Defines a member's Stores, whose structs are named after `name`, and returns them as an
/// argument.
std::string print_stores(Instantiation& text, std::string_view name, const Member& member);

/// A tap's line, as a lambda of the column.
std::string print_line(const Member& member, const Tap& tap);

}  // namespace cupola::cuda::gemv
