#pragma once

#include "plan/tactic.h"

namespace cupola::cuda {

const Backend& backend();

/// A stand-in for a GPU that is absent, such as "sm_89". Throws UnsupportedError for others.
Target typical_target(const std::string& architecture);

}  // namespace cupola::cuda
