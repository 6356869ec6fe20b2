#pragma once

// The weights of a product of few rows, which are read as they lie.

#include "cuda/jit/functor.h"

namespace cupola::cuda::gemv {

/// The bytes of each line that a warp takes at a time.
constexpr int kPieceBytes = 128;

/// kernels/gemv/stream.cuh gives the meanings.
struct Format {
  DType stored;
  int bits;
  int64_t group;
  bool has_zeros = false, has_offsets = false;

  [[nodiscard]] bool is_narrow() const { return bits < 16; }
  /// The elements in a piece.
  [[nodiscard]] int piece() const { return kPieceBytes * 8 / bits; }
  [[nodiscard]] std::vector<Constant> constants() const;
  bool operator==(const Format&) const = default;
};

struct Matrix {
  Format format;
  Value stored;  ///< [N, K], with four bits packed two to a byte.
  /// Of narrow weights: the scale, the zero point and the offset, as float32 [N, K / group].
  Values parts = {};
};

/// Whether a value of the emitter's graph follows from weights alone, and cannot fault. A kernel
/// may then read what goes into it before its wait.
bool is_constant(const Problem& problem, const Emitter& emitter, Value value);

/// None if the right operand of a product, `factor`, is no constant matrix in a known format.
std::optional<Matrix> find_matrix(const Problem& problem, Emitter& emitter, Value factor);

/// Defines the struct `name`, which gives the Group for a row and a number, and returns it as an
/// argument.
std::string print_groups(Instantiation& text, std::string_view name, const Matrix& matrix);

/// A program of no reduction, over the indices `row` and `column`, with no lanes. `position` says
/// which of its elements those stand for.
Program over_rows_and_columns(Program program, Expr row, Expr column, Expr position);

}  // namespace cupola::cuda::gemv
