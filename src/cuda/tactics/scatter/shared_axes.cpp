#include "cuda/tactics/scatter/shared_axes.h"

#include <algorithm>

#include "cuda/jit/parts.h"

namespace cupola::cuda {

SharedAxes::SharedAxes(const Node& scatter, const Emitter& emitter) {
  const Shape &from = emitter.graph()[scatter.operands.back()].type.shape, &to = scatter.type.shape;
  const auto most = static_cast<int>(std::min(from.size(), to.size())) - 1;
  if (most <= 0) return;
  Shape at;
  for (Expr size : from) at.push_back(Expr::index(fmt::format("at{}", at.size()), size));
  const Values indices(scatter.operands.begin() + 1, scatter.operands.end() - 1);
  const Program program = lower_part(emitter, indices, {}, flatten(at, from), at[0]).program;
  const auto is_kept = [&](size_t from_axis, size_t to_axis) {
    const Instruction& own = program.code[program.stores[to_axis].value];
    return from[from_axis] == to[to_axis] && own.kind == Instruction::Kind::index &&
           own.position == at[from_axis];
  };
  const auto is_shared = [&](size_t from_axis, size_t to_axis) {
    return is_kept(from_axis, to_axis) &&
           std::ranges::count_if(program.stores, Dependence(program, at[from_axis]),
                                 &Store::value) == 1;
  };
  while (kept < most && is_kept(kept, kept)) ++kept;
  while (first < most && is_shared(first, first)) ++first;
  while (first + last < most && is_shared(from.size() - 1 - last, to.size() - 1 - last)) ++last;
}

}  // namespace cupola::cuda
