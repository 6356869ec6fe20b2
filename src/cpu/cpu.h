#pragma once

#include "plan/tactic.h"

namespace cupola::cpu {

Device& device();
const Backend& backend();

}  // namespace cupola::cpu
