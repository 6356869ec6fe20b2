#include "base/dump.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/check.h"

namespace cupola {

void dump(const std::string& name, const std::function<std::string()>& text) {
  const char* folder = std::getenv("CUPOLA_DUMP");
  if (!folder || !*folder) return;
  std::error_code reported_below;
  std::filesystem::create_directories(folder, reported_below);
  std::ofstream file(std::filesystem::path(folder) / name);
  file << text() << std::flush;
  require<Error>(file.good(), "CUPOLA_DUMP is {:?}, but {} cannot be written there", folder, name);
}

}  // namespace cupola
