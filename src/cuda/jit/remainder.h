#pragma once

#include "cuda/jit/printer.h"

namespace cupola::cuda {

/// The elements of a pointwise program that come after its last whole run. An extra block at the
/// grid's end takes them one to a thread, so that the others move wide runs whatever the count is.
class Remainder {
 public:
  Remainder(const Program& program, int width, Writer& out)
      : program_(with_lanes(program, &Program::row, 1)),
        printer_(program_, out),
        width_(width),
        out_(out) {}

  [[nodiscard]] const Printer& printer() const { return printer_; }

  void print(size_t first_size) {
    out_.block("if (blockIdx.x == gridDim.x - 1)", [&] {
      printer_.name_sizes(first_size);
      out_.line("const Index rows = {};", printer_.inline_index(extent(program_.row)));
      out_.line("const Index row = rows - rows % {} + threadIdx.x;", width_);
      out_.line("wait_for_previous_kernel();");
      out_.line("if (row >= rows) return;");
      for (int i = 0; i < std::ssize(program_.code); ++i) printer_.declare(i), printer_.assign(i);
      for (int i = 0; i < std::ssize(program_.stores); ++i) printer_.store(i);
      out_.line("return;");
    });
  }

 private:
  const Program program_;
  Printer printer_;
  int width_;
  Writer& out_;
};

}  // namespace cupola::cuda
