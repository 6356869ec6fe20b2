#include "cuda/jit/rounding.h"

#include <algorithm>

namespace cupola::cuda {

using Kind = Instruction::Kind;

std::vector<int> readers_of(const Program& program, int instruction) {
  std::vector<int> readers;
  for (int i = instruction + 1; i < std::ssize(program.code); ++i)
    readers.insert(readers.end(), std::ranges::count(program.code[i].operands, instruction), i);
  readers.insert(readers.end(), std::ranges::count(program.stores, instruction, &Store::value),
                 kStored);
  return readers;
}

int before_rounding(const Program& program, int instruction) {
  const Instruction& x = program.code[instruction];
  const bool rounds =
      x.kind == Kind::apply && (x.op == Op::quantize || (x.op == Op::cast && is_half(x.dtype)));
  return rounds && compute_type(program.code[x.operands[0]].dtype) == DType::f32 ? x.operands[0]
                                                                                 : instruction;
}

bool is_coarse(const Program& program, int instruction) {
  const auto hides_error = [&](int reader) {
    if (reader == kStored) return false;
    return before_rounding(program, reader) == instruction ||
           (program.code[reader].op == Op::mul && is_coarse(program, reader));
  };
  return is_half(program.code[instruction].dtype) ||
         std::ranges::all_of(readers_of(program, instruction), hides_error);
}

}  // namespace cupola::cuda
