#pragma once

#include "engine/manifest.h"
#include "plan/planner.h"

namespace cupola {

/// Why a plan cannot be trusted on `here`, if it cannot.
std::optional<std::string> mismatch(const Plan& plan, const Target& here);

/// Replaces the plan with one for `device`, made from the graph or found in the cache. Returns
/// what a user should know of it, if anything.
std::optional<std::string> plan_again(Contents& contents, Device& device, const Progress& progress);

}  // namespace cupola
