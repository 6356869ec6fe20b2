#pragma once

#include "cuda/jit/writer.h"
#include "fuse/program.h"

namespace cupola::cuda {

/// Prints a scalar program's instructions as CUDA statements, in the vocabulary of
/// kernels/core/scalar.cuh. The code around them defines the type Index, the pointers in0, out0 and
/// so on, `fault`, and each symbol and index under the name that it has here.
///
/// The program has lanes. A value that differs between them is an array, and adjacent aligned
/// elements move as one run.
class Printer {
 public:
  Printer(const Program& program, Writer& writer);

  /// The program's symbols. The code knows them as size0 and so on, as their names are the user's.
  [[nodiscard]] const Shape& symbols() const { return symbols_; }
  /// Defines those, as a framed kernel's sizes from the number `first` on.
  void name_sizes(size_t first = 0);
  /// "i32" if no position can overflow that, else "i64".
  [[nodiscard]] std::string_view index_type() const;
  [[nodiscard]] bool varies_by_lane(int instruction) const { return by_lane_(instruction); }

  /// An instruction's variable, and its value in the lane `lane`.
  [[nodiscard]] std::string variable(int instruction) const;
  [[nodiscard]] std::string value(int instruction) const;
  /// An expression with no subexpression named, for one that is short.
  [[nodiscard]] std::string inline_index(Expr expr) const;

  /// With `steps`, the variable holds that many values, and from now on means the one at `step`.
  void declare(int instruction, int64_t steps = 0);
  /// Computes a declared instruction other than a reduction.
  void assign(int instruction);
  void store(int output);

  /// Whether an instruction loads adjacent, aligned elements, which are all inside or all outside.
  [[nodiscard]] bool loads_run(int instruction) const;
  /// The address of such a run and whether it is inside, as two arguments.
  std::string locate_run(int instruction);
  /// Whether an output's lanes go to adjacent, aligned elements, all of them or none.
  [[nodiscard]] bool stores_run(int output) const;

  /// Runs `body` in a loop over `lane` if `needed`.
  void for_lanes(bool needed, const std::function<void()>& body);

 private:
  using Names = ExprMap<std::string>;

  std::string index(Expr expr, Names* temporaries) const;
  std::string condition(const std::vector<Expr>& guards, Names& temporaries) const;
  std::string scalar(const Instruction& instruction, Names& temporaries) const;
  [[nodiscard]] std::optional<Expr> run_start(Expr position) const;

  const Program& program_;
  Writer& out_;
  Dependence by_lane_;
  int64_t width_;
  Shape symbols_;
  ExprMap<int> binders_;
  std::vector<bool> kept_;
};

std::string literal_text(Scalar value, DType dtype);

}  // namespace cupola::cuda
