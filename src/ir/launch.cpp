#include "ir/launch.h"

#include "base/check.h"

namespace cupola {

ForeignKernel ForeignKernel::of(const Node& launch) {
  try {
    const Json json = Json::parse(launch.text("kernel"));
    ForeignKernel kernel{json.at("entry"),
                         json.at("code"),
                         json.at("architecture"),
                         json.at("threads"),
                         json.at("shared_bytes"),
                         json.at("cluster"),
                         {}};
    for (const Json& argument : json.at("arguments")) {
      kernel.arguments.push_back({argument.at("type"), argument.value("operand", -1), {}});
      if (argument.contains("bits")) kernel.arguments.back().bits = argument["bits"];
    }
    return kernel;
  } catch (const Json::exception& error) {
    fail("a launch does not describe its kernel: {}", error.what());
  }
}

}  // namespace cupola
