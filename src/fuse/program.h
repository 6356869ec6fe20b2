#pragma once

// A region as straight-line scalar code, which the CPU interprets and the CUDA back end prints.

#include <functional>

#include "ir/graph.h"

namespace cupola {

/// Each instruction gives one scalar of its `dtype`, held in compute_type(dtype).
struct Instruction {
  enum class Kind : uint8_t {
    literal,  ///< `literal`.
    index,    ///< The value of `position`, as an i64.
    inside,   ///< Whether the guards hold.
    load,     ///< Element `position` of input `buffer` if the guards hold, else zero.
    apply,    ///< The scalar `op` on `operands`. Only a cast rounds to a 16-bit float.
    reduce,   ///< `op` over every column of its operand, starting from identity().
    bind,     ///< Gives the index `position` its operand's value, clamped to its extent. If
              ///< that changes it and the guards hold, it raises the fault flag. Has no result.
  };

  Kind kind;
  DType dtype;
  Op op = Op::copy;
  std::vector<int> operands = {};  ///< Earlier instructions.
  Scalar literal = int64_t{0};
  int buffer = 0;
  Expr position = 0;
  std::vector<Expr> guards = {};  ///< They hold if none is negative.
};

/// Writes instruction `value` to an element of an output: store i to output i.
struct Store {
  int value;
  Expr position;

  /// Rows may meet at an element, and the output's other elements stay as they were.
  struct Scatter {
    Op combine;     ///< Of what the element holds and the value; `copy` gives the value.
    int condition;  ///< The instruction that says whether to write at all.
  };
  std::optional<Scatter> scatter = {};
};

/// Runs once for each `row`. What depends on `column` runs for each column within it. A program
/// with no reduction has one column. Rows are independent, but for a scatter.
struct Program {
  Shape row_shape, column_shape;  ///< The axes that the two indices run through, row-major.
  Expr row, column;
  Expr lane = 0;  ///< See with_lanes().
  bool lanes_split_columns = false;
  std::vector<DType> inputs, outputs;
  std::vector<Instruction> code;
  std::vector<Store> stores;
  /// The instruction that says whether anything reads a row's results. The other rows may be
  /// skipped. Files do not keep it.
  std::optional<int> is_needed = {};

  [[nodiscard]] bool can_fault() const;
};

inline Expr extent(Expr index) { return index.operands()[0]; }

/// Whether a region's graph can be lowered: attention, scans and sorts cannot.
bool has_program(const Graph& graph);

/// Lowers a region's graph. A matmul, convolution or pool becomes a reduction. A scatter has a row
/// for each update, and expects its output to hold its first operand.
Program lower(const Graph& graph);

/// What a reduction with `op` starts from.
Scalar identity(Op op, DType dtype);

Program substitute(Program program, const ExprMap<Expr>& replacements);

/// Splits the index `axis` (&Program::row or &Program::column) into runs of `width`, and leaves
/// out any remainder. It then counts runs, and `lane` is the place within one. A guard that is the
/// same throughout a run comes out free of `lane`.
Program with_lanes(Program program, Expr Program::* axis, Expr width);

/// What in a program changes with one of its indices, directly or through a bound index.
class Dependence {
 public:
  Dependence(const Program& program, Expr index);

  [[nodiscard]] bool operator()(int instruction) const { return instructions_[instruction]; }
  [[nodiscard]] bool operator()(Expr expr) const;
  [[nodiscard]] bool operator()(const std::vector<Expr>& guards) const;
  /// How far `position` moves when the index grows by one, if that is always the same.
  [[nodiscard]] std::optional<Expr> stride(Expr position) const;

 private:
  Expr index_;
  std::vector<Expr> bound_;
  std::vector<bool> instructions_;
};

/// For each instruction, how many sweeps over the columns must end before it can run. A reduce
/// of stage s accumulates in sweep s - 1. Softmax has two sweeps before the one that stores.
std::vector<int> stages_of(const Program& program);

/// The instructions that `roots` read, in order and with the roots, going no further than those
/// that `is_known` accepts. It follows bound indices as well as operands.
std::vector<int> closure(const Program& program, const std::vector<int>& roots,
                         const std::function<bool(int)>& is_known);

std::string format_as(const Program& program);
void to_json(Json& json, const Program& program);
void from_json(const Json& json, Program& program);

}  // namespace cupola
