#include "engine/validate_program.h"

#include <algorithm>

#include "base/check.h"
#include "fuse/program.h"

namespace cupola {
namespace {

using Kind = Instruction::Kind;

/// `given` are the types that its operands are held in.
bool is_sound(const Instruction& x, const std::vector<DType>& given, const Program& program) {
  const DType held = compute_type(x.dtype);
  switch (x.kind) {
    case Kind::literal:
    case Kind::index: return given.empty() && (x.kind == Kind::literal || held == DType::i64);
    case Kind::inside: return given.empty() && held == DType::boolean;
    case Kind::load:
      return given.empty() && 0 <= x.buffer && x.buffer < std::ssize(program.inputs) &&
             compute_type(program.inputs[x.buffer]) == held;
    case Kind::reduce: return given == std::vector{held};
    case Kind::bind:
      return given == std::vector{DType::i64} && x.position.kind() == Expr::Kind::index;
    case Kind::apply: break;
  }
  const OpInfo& row = info(x.op);
  if (given.empty() || std::ssize(given) != row.operands) return false;
  if (x.op == Op::cast) return true;
  if (x.op == Op::quantize) return is_float(given[0]) && is_narrow(x.dtype);
  std::vector<DType> expected(given.size(), given.back());
  if (x.op == Op::where) expected[0] = DType::boolean;
  return given == expected &&
         held == (row.typing == Typing::predicate ? DType::boolean : given.back());
}

void validate_program(const Step& step) {
  if (step.kind != "cpu.program") return;
  const Program program = step.parameters.at("program");
  std::vector<DType> held;
  const auto type_of = [&](int value) {
    require<Error>(0 <= value && value < std::ssize(held), "a program reads no value");
    return held[value];
  };
  for (const Instruction& x : program.code) {
    std::vector<DType> given;
    for (int operand : x.operands) given.push_back(type_of(operand));
    require<Error>(is_sound(x, given, program), "instruction {} of a program is unsound",
                   held.size());
    held.push_back(compute_type(x.dtype));
  }
  const auto fits = [&](const Store& store, DType output) {
    return type_of(store.value) == compute_type(output) &&
           (!store.scatter || type_of(store.scatter->condition) == DType::boolean);
  };
  require<Error>(std::ranges::equal(program.stores, program.outputs, fits),
                 "a program does not write its outputs");
  const bool has_flag = step.operands.size() > program.inputs.size() + program.outputs.size();
  require<Error>(has_flag == program.can_fault(), "a program has the wrong operands");
}

}  // namespace

void validate_programs(const Plan& plan) {
  for (const Weight& weight : plan.weights) {
    if (weight.pack) validate_program(*weight.pack);
  }
  for (const Variant& variant : plan.variants)
    std::ranges::for_each(variant.steps, validate_program);
}

}  // namespace cupola
