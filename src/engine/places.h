#pragma once

#include "plan/planner.h"

namespace cupola {

/// "cpu" or "cuda:0". Throws DeviceError if it is not in this machine.
Device& open_device(const std::string& name);

/// The back end, target and device for a device's name, or for an architecture such as "sm_90".
PlanOptions options_for(const std::string& place);

}  // namespace cupola
