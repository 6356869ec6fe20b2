#pragma once

// An attention's edit, or the work that makes its bias, printed as the Scorer that
// kernels/attention/common.cuh describes.

#include "cuda/jit/parts.h"
#include "cuda/tactics/attention/tiling.h"

namespace cupola::cuda {

class Scorer {
 public:
  /// None if there is no edit, and no bias that would have to be written out for every score.
  static std::optional<Scorer> of(Emitter& emitter, const Node& attention);

  [[nodiscard]] ScorerCost cost(const AttentionTiling& tiling) const;
  /// Defines the struct Scorer, and returns it as an argument.
  std::string print(Instantiation& text, const AttentionTiling& tiling) const;

 private:
  /// Which of the functor's calls runs an instruction.
  enum class Phase : uint8_t { start, load, finish };

  /// The program for a thread's scores in one row of a strip.
  struct Schedule {
    Program program;
    int steps;
    std::vector<Phase> phases = {};
    std::vector<int> distinct = {};  ///< How many of a load's steps read different places.
  };

  Scorer(Part part, std::optional<Value> products) : part_(std::move(part)), products_(products) {}
  [[nodiscard]] Schedule schedule(const AttentionTiling& tiling) const;
  [[nodiscard]] bool is_product(const Instruction& x) const;
  [[nodiscard]] std::vector<int> code(const Program& program) const;

  Part part_;
  std::optional<Value> products_;  ///< What stands for those in an edit.
};

}  // namespace cupola::cuda
