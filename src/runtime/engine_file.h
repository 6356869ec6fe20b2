#pragma once

// The container: a safetensors file. docs/engine-file.md describes it.

#include <filesystem>

#include "base/type.h"

namespace cupola {

constexpr int kFormatVersion = 1;

struct EngineFile {
  Json manifest;
  HostTensors tensors;
};

/// Replaces `path` whole, or leaves it as it was and throws EngineFileError.
void write_engine_file(const std::filesystem::path& path, const EngineFile& file);

/// The tensors point into the mapped file, and match their checksums. Throws EngineFileError.
EngineFile read_engine_file(const std::filesystem::path& path);

}  // namespace cupola
