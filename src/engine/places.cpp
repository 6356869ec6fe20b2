#include "engine/places.h"

#include "base/cache.h"
#include "base/check.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"
#include "cuda/driver/gpu.h"

namespace cupola {

Device& open_device(const std::string& name) {
  if (name == "cpu") return cpu::device();
  require<DeviceError>(name.starts_with("cuda:"), "Cupola runs on cpu or cuda, not on {}", name);
  return cuda::Gpu::open(std::stoi(name.substr(5)));
}

PlanOptions options_for(const std::string& place) {
  if (place == "cpu") return {cpu::backend(), cpu::device().target(), &cpu::device()};

  // Timings are cached by the exact GPU, so the cache remembers which it last saw of each
  // architecture. A copy of the cache then tunes a build on a machine that has none.
  const Cache targets("targets");
  if (place.starts_with("sm_")) {
    const std::optional<std::string> seen = targets.find(place);
    return {cuda::backend(), seen ? Json::parse(*seen).get<Target>() : cuda::typical_target(place),
            nullptr};
  }
  Device& device = open_device(place);
  targets.store(device.target().architecture, Json(device.target()).dump());
  return {cuda::backend(), device.target(), &device};
}

}  // namespace cupola
