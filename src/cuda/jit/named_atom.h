#pragma once

#include "cuda/jit/functor.h"

namespace cupola::cuda {

/// For a kernel whose products differ in their operands' types. Defines the struct `name`, with an
/// Atom and its wgmmas as a Config has its own, and returns the member of Config that stands for
/// it.
inline Constant print_named_atom(Writer& out, std::string_view name, const Atom& atom,
                                 const std::vector<Wgmma>& products = {}) {
  const auto members = [&] {
    print_atom(out, atom);
    for (const Wgmma& wgmma : products) print_wgmma(out, atom, wgmma);
  };
  out.block(fmt::format("struct {}", name), members, ";\n");
  return Constant::type(name, fmt::format("::{}", name));
}

}  // namespace cupola::cuda
