#pragma once

// The products that tensor cores do. All else about a type of operand follows from its row in
// atom.cpp, which is printed into a kernel as its Config::Atom.

#include "cuda/hardware.h"
#include "cuda/jit/writer.h"
#include "ir/graph.h"

namespace cupola::cuda {

/// sums[16, 8] += left[16, depth] right[8, depth]^T, or a wgmma of as many rows and columns as it
/// takes.
struct Atom {
  DType left, right, sums;
  int depth;                  ///< Two chunks.
  std::string_view operands;  ///< Their types in the instruction.
  int Rates::* rate;
  /// Whether operands must be rounded on their way, as tensor cores would truncate them.
  bool rounds = false;
  /// Whether ldmatrix, stmatrix and wgmma can transpose them, which needs 16 bits.
  bool transposes = false;
  /// sm_75 does it in pieces that are one chunk deep, and have this many rows. 0 if it cannot.
  int piece_rows = 0;
  /// Whether tensor cores keep too few bits of its sums, so that only short ones are left to them.
  /// Its mma() sees to that, and kernels/mma/wgmma.cuh has the way for a wgmma.
  bool promotes = false;
  /// Whether each float32 operand is taken as the sum of two of TF32, in three instructions.
  bool splits = false;
};

/// Float32 at nearly its own precision, on mma.sync alone.
constexpr Atom kSplitFloat32{.left = DType::f32,
                             .right = DType::f32,
                             .sums = DType::f32,
                             .depth = 8,
                             .operands = "tf32.tf32",
                             .rate = &Rates::tf32,
                             .splits = true};

/// The atom for a left operand of a type, or null.
const Atom* atom_for(DType operands);
const Atom* atom_for(DType left, DType right);
/// The same for a matmul, a convolution or an attention of floats. Float32 has one only if it
/// allows TF32.
const Atom* atom_for(const Node& anchor);
/// Of floats or of eight bits.
const Atom* atom_for(const Graph& graph, const Node& anchor);
/// Whether a target's tensor cores take operands of a type.
bool has_atom(const Target& target, DType operands);

/// A member of a Config that is a wgmma: name(Accumulator*, left, u64 right).
struct Wgmma {
  std::string_view name = "wgmma";
  int columns;
  bool left_in_registers = false;  ///< Then it is a FragmentA, and otherwise a descriptor.
  bool transposed_left = false;    ///< Its rows are adjacent in shared memory, not its depth.
  bool transposed_right = false;   ///< Its columns are.
  bool overwrites = false;         ///< The product replaces the sums.
};

/// Defines the struct Atom, as kernels/mma/atoms.cuh describes it.
void print_atom(Writer& out, const Atom& atom);
void print_wgmma(Writer& out, const Atom& atom, const Wgmma& wgmma);

}  // namespace cupola::cuda
