#pragma once

#include "ir/graph.h"

namespace cupola {

/// A launch's attribute `kernel`: machine code that another compiler made, and how to call it.
struct ForeignKernel {
  /// The launch has one of its `values` for each. That is a pointer's offset in bytes, or the
  /// value of an integer that has no `bits`.
  struct Argument {
    std::string type;              ///< "pointer", or a scalar's, such as "i32" or "fp32".
    int operand = -1;              ///< The one that a pointer points into.
    std::optional<uint64_t> bits;  ///< Of a constant.
  };

  std::string entry, code, architecture;
  int threads = 0, shared_bytes = 0, cluster = 1;
  std::vector<Argument> arguments;

  /// Throws Error if the text is not a kernel.
  static ForeignKernel of(const Node& launch);
};

}  // namespace cupola
