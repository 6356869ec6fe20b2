#pragma once

#include <span>

namespace cupola::cuda {

struct Header {
  const char* name;
  const char* text;
};

/// The files of src/cuda/kernels, which cmake/embed_kernels.cmake compiles in.
std::span<const Header> kernel_headers();

}  // namespace cupola::cuda
