#pragma once

// Where a scalar program rounds, which lets printed code take cheaper ways to the same place.

#include "fuse/program.h"

namespace cupola::cuda {

/// The reader of an instruction that is a store.
constexpr int kStored = -1;

/// One for each time that an instruction is read.
std::vector<int> readers_of(const Program& program, int instruction);

/// The float32 that an instruction quantises or casts to 16 bits, or else the instruction itself. A
/// store can round two of those at once.
int before_rounding(const Program& program, int instruction);

/// Whether an instruction has 16 bits, or is at most scaled before it is rounded to 16 or fewer.
bool is_coarse(const Program& program, int instruction);

}  // namespace cupola::cuda
