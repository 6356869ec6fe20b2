#pragma once

// What the tactics for anchors share. Their tasks know only f32 and f64, so 16-bit floats are
// converted on the way in, which for weights happens at load, and on the way out.

#include "plan/emitter.h"

namespace cupola::cpu {

/// One proposal if the region's anchor is an `op`, else none. Integers are left to the
/// interpreter, where it can take them, but for products that floats sum exactly.
std::vector<Proposal> propose_for(Op op, const Problem& problem);

/// The floats that a task computes `anchor` in.
DType task_type(const Graph& graph, const Node& anchor);

/// Which axis of a strided operand a task needs to be contiguous.
enum class Contiguous : uint8_t { none, last, either_of_last_two };

/// `value` as `dtype`: where it lies if that will do, else a copy in which broadcasts take no room.
Emitter::Strided strided(Emitter& emitter, Value value, DType dtype, Contiguous contiguous);

/// Where the next step must write `anchor`, in its task_type().
Operand computed_result(Emitter& emitter, Value anchor);

}  // namespace cupola::cpu
