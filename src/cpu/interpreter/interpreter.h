#pragma once

#include <memory>

#include "cpu/interpreter/traversal.h"

namespace cupola::cpu {

/// Runs a routine on one thread. Its results do not depend on which strips it is given.
class Interpreter {
 public:
  /// `tensors` are the step's operands.
  Interpreter(const Routine& routine, Traversal traversal, std::span<void* const> tensors);

  void run(Strip strip);

 private:
  /// Visits every column, and returns for how many of `rows` it did.
  int64_t sweep(const std::vector<int>& operations, int64_t rows);
  void start_reduction(int value);
  void finish_reduction(int value);
  void execute(int value, int64_t lanes);
  void scatter(int value, int64_t lanes);
  [[nodiscard]] void* address(const Operation& access, Line position, int64_t lanes) const;

  const Routine& routine_;
  Traversal traversal_;
  std::span<void* const> tensors_;
  std::vector<Line> lines_;
  std::vector<std::byte> memory_;
  /// By operation: an array of its own, and where its result is, which may be in a tensor.
  std::vector<std::byte*> arrays_;
  std::vector<const void*> results_;
};

}  // namespace cupola::cpu
