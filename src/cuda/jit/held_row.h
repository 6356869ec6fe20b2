#pragma once

// Prints a program for one row, which a team of threads holds in registers through all its
// reductions. The code around it defines `row`, and the Teams as `Threads`.

#include "cuda/jit/printer.h"

namespace cupola::cuda {

class HeldRow {
 public:
  /// The program has a constant number of columns, and its lanes go along them.
  HeldRow(const Program& program, Printer& printer, Writer& out, int team);

  /// These two let some loads that need no other instruction go ahead of the rest.
  void declare(const std::vector<int>& instructions);
  void load(const std::vector<int>& loads);

  /// Computes all else, and then runs `store` for each `column` of the thread's.
  void compute(const std::function<void()>& store);

 private:
  [[nodiscard]] bool is_swept(int instruction) const;
  /// Computes what `roots` need, and runs `then` for each column.
  void sweep(const std::vector<int>& roots, const std::function<void()>& then);
  void reduce(const std::vector<int>& reductions);
  void for_steps(const std::function<void()>& body);

  const Program& program_;
  Printer& printer_;
  Writer& out_;
  Dependence by_column_;
  int64_t columns_;
  int team_;
  std::vector<bool> is_declared_;
};

}  // namespace cupola::cuda
