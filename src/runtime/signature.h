#pragma once

#include <span>

#include "runtime/plan.h"

namespace cupola {

/// What the runtime checks of an argument.
struct Argument {
  DType dtype;
  std::span<const int64_t> shape;
};

/// Checks a call's arguments against a plan, and finds the sizes of its symbols.
class Signature {
 public:
  /// Throws UnsupportedError if some symbol cannot be read off the inputs' shapes.
  explicit Signature(const Plan& plan);

  /// Throws InputError, naming the argument. Allocates nothing if all sizes are static.
  [[nodiscard]] Bindings bind(std::span<const Argument> arguments) const;
  void check_count(size_t count) const;
  /// Throws InputError if a tensor that the call writes shares memory with another. `tensors` are
  /// dense: the inputs, then any outputs that the caller has placed.
  void check_overlaps(std::span<const Argument> tensors, std::span<void* const> addresses) const;

  [[nodiscard]] bool is_written(size_t input) const { return written_[input]; }
  [[nodiscard]] const std::string& name(size_t input) const { return names_[input]; }

 private:
  /// An axis whose size is `scale` * `symbol` + `shift`.
  struct Source {
    Expr symbol;
    size_t input, axis;
    int64_t scale, shift;
  };

  [[noreturn]] void refuse_shape(size_t input, const Argument& given, const Bindings& sizes) const;

  std::vector<Type> types_;
  std::vector<std::string> names_;
  std::vector<bool> written_;
  std::vector<Source> sources_;
};

}  // namespace cupola
