#pragma once

// A scalar program with its sizes bound, in the form that the interpreter runs.

#include <array>

#include "cpu/interpreter/lines.h"
#include "cpu/kernels/kernels.h"
#include "fuse/program.h"

namespace cupola::cpu {

/// Gives an array of `dtype`, one element a lane. A 16-bit float has become f32 by now.
struct Operation {
  enum class Kind : uint8_t {
    constant,  ///< `bits` in every lane.
    line,      ///< The values of `position`.
    inside,    ///< Whether `guard` holds.
    choose,    ///< Operand 0 if `guard` holds, else operand 1.
    load,      ///< `tensor` at `position` if `guard` holds, else operand 0.
    gather,    ///< `tensor` at the positions that operand 0 gives.
    apply,     ///< `loop` on the operands.
    spread,    ///< Operand 0, which belongs to a row, as each of the row's columns sees it.
    reduce,    ///< `loop` over every column of operand 0, starting from operand 1.
    store,     ///< Writes operand 0 to `tensor` at `position`.
    scatter,   ///< Lane by lane where operand 2 is true, writes operand 0 to `tensor` at the
               ///< position that operand 1 gives, combined by `loop`, if any, with what is there.
    fault,     ///< Sets the flag `tensor` if any lane of operand 0 is true.
  };

  Kind kind;
  DType dtype;
  std::vector<int> operands = {};
  Loop loop = nullptr;
  Move move = nullptr;  ///< Of a load or a store; any other's fills lanes with one element.
  int tensor = 0;       ///< Among the step's operands.
  int position = LineCode::kZero, guard = LineCode::kZero;
  int64_t bits = 0;
};

struct Tensor {
  DType dtype;
  int64_t elements, element_bytes;
};

/// Operations to run once, and then operations to run for each column. Among the latter, a reduce
/// takes in one more column.
struct Stage {
  std::vector<int> once, sweep;
};

struct Routine {
  Ints row_shape;
  int64_t rows, columns;
  std::vector<Tensor> tensors;  ///< The inputs, then the outputs.
  LineCode lines;
  std::vector<Operation> operations;
  std::vector<int> constants;
  std::vector<Stage> stages;
  bool is_serial = false;  ///< Whether rows must run in order, as they may write one element.
};

/// `elements` gives the size of each input, and then of each output.
Routine translate(const Program& program, const Ints& elements, const Bindings& sizes);

}  // namespace cupola::cpu
