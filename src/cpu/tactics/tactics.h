#pragma once

#include "plan/tactic.h"

namespace cupola::cpu {

/// Interprets the region's scalar program. Takes any region that has one.
extern const Tactic kGeneric;
Step generic_step(const Graph& graph, const Problem& problem, Sources& sources);

/// These run a float anchor alone, and leave the work around it to generic steps.
extern const Tactic kMatmul, kConvolution, kAttention, kNms, kRoiAlign;
extern const Tactic kRecurrence, kFourier, kRouted;
/// These take any dtype.
extern const Tactic kScan, kCompact, kSort, kSearch;
extern const Tactic kBag;

}  // namespace cupola::cpu
