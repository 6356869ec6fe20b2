#pragma once

#include <nlohmann/json.hpp>

namespace cupola {

/// Plain data: configs, step parameters, cache entries and the engine file's manifest.
using Json = nlohmann::json;

}  // namespace cupola
