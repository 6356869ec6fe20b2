#pragma once

// Rows of an odd length start anywhere within a run. Each is swept as the aligned runs that it
// holds, and the few elements before and after those, its edges, go one to a thread.

#include "cuda/jit/printer.h"

namespace cupola::cuda {

/// Whether the rows that `program` reduces lie one after another in memory.
bool has_dense_rows(const Program& program);
/// The program on all columns but the edges, starting at a multiple of `width` in such a tensor.
Program without_edges(const Program& program, int width);

/// Its instructions have the numbers of the sweeps' own, so both know a row's values by one name.
class Edges {
 public:
  Edges(const Program& program, int width, Writer& out);

  /// How many members a team needs.
  static int most(int width) { return 2 * (width - 1); }
  [[nodiscard]] const Printer& printer() const { return printer_; }

  /// Loads once what every sweep needs.
  void load();
  /// Computes the `roots` of a sweep, and then prints `use` of them.
  void sweep(const std::vector<int>& roots, const std::function<void(Printer&)>& use);

 private:
  void on_edges(const std::function<void()>& body);

  const std::vector<int> loads_;
  const Dependence is_swept_;
  const Program program_;
  Printer printer_;
  Writer& out_;
};

}  // namespace cupola::cuda
