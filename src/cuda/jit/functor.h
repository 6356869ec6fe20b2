#pragma once

#include "cuda/jit/kernel.h"
#include "cuda/jit/printer.h"
#include "plan/emitter.h"

namespace cupola::cuda {

/// The source and the arguments of a kernel that instantiates a template with printed functors.
class Instantiation {
 public:
  explicit Instantiation(Emitter& emitter) : emitter_(emitter) {}

  Writer& out() { return out_; }

  /// Defines the struct `name`, and returns an expression that makes one. Its first members are
  /// what the instructions `code` need, `members` prints the rest, and the `program` is of `part`.
  /// It stores to the result() of each of `roots`, which may be none.
  std::string functor(std::string_view name, const Program& program, const std::vector<int>& code,
                      const Subgraph& part, const Values& roots,
                      const std::function<void(Printer&)>& members);

  /// An expression of the type Index for a size: a constant, or an argument.
  std::string size(Expr size);

  /// "i32" if that holds every position and size so far, else "i64".
  [[nodiscard]] std::string_view index_type() const { return needs_i64_ ? "i64" : "i32"; }
  [[nodiscard]] std::string parameters() const;
  /// The kernel with its operands and sizes, still without its source and its launch.
  [[nodiscard]] const Kernel& kernel() const { return kernel_; }

 private:
  Emitter& emitter_;
  Writer out_;
  Kernel kernel_;
  std::vector<std::string> pointers_;
  bool needs_i64_ = false;
};

}  // namespace cupola::cuda
