#include "cuda/jit/parts.h"

#include <algorithm>
#include <numeric>

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// Makes a program give zeros from the end of its rows up to `rows`. A pad in the graph would do
/// that too, but positions simplify much better while the row is known to be in range.
Program with_zero_rows(Program program, Expr rows) {
  const Expr longer = Expr::index(program.row.name(), rows);
  const Expr guard = extent(program.row) - 1 - longer;
  if (rows == extent(program.row)) return program;
  program = substitute(program, {{program.row, longer}});
  program.row = longer;

  for (Instruction& x : program.code) {
    if (x.kind == Kind::load || x.kind == Kind::bind) x.guards.push_back(guard);
  }
  int& result = program.stores[0].value;
  if (program.code[result].kind == Kind::load) return program;
  const DType dtype = program.code[result].dtype;
  const auto next = static_cast<int>(program.code.size());
  program.code.push_back({.kind = Kind::inside, .dtype = DType::boolean, .guards = {guard}});
  program.code.push_back(
      {.kind = Kind::literal, .dtype = dtype, .literal = identity(Op::add, dtype)});
  program.code.push_back({Kind::apply, dtype, Op::where, {next, result, next + 1}});
  result = next + 2;
  return program;
}

}  // namespace

Part lower_part(const Emitter& emitter, const Values& roots, const Values& given, Expr position,
                Expr last) {
  Subgraph subgraph = emitter.remainder(roots, given);
  Program program = lower(subgraph.graph);
  program = substitute(program, {{program.row, position}});
  program.row = last;
  return {std::move(subgraph), std::move(program)};
}

Part lower_factor(const Emitter& emitter, Value factor, int64_t width) {
  const Shape& shape = emitter.graph()[factor].type.shape;
  const Shape at{Expr::index("batch", shape[0]), Expr::index("row", shape[1]),
                 Expr::index("chunk", shape[2])};
  Part part = lower_part(emitter, {factor}, {}, flatten(at, shape), at[2]);
  part.program =
      with_lanes(with_zero_rows(part.program, round_up(shape[2], width)), &Program::row, width);
  return part;
}

bool is_in_memory(const Part& factor) {
  Writer unused;
  return Printer(factor.program, unused).loads_run(factor.program.stores[0].value) &&
         !factor.program.can_fault();
}

std::string print_factor(Instantiation& text, std::string_view name, const Part& factor,
                         FactorUse use) {
  const Program& program = factor.program;
  const int result = program.stores[0].value;
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  Writer& out = text.out();
  return text.functor(name, program, code, factor.subgraph, {}, [&](Printer& printer) {
    const bool in_memory = use.may_copy && is_in_memory(factor);
    const Dependence by_lane(program, program.lane);
    const bool along_rows = std::ranges::none_of(program.code, [&](const Instruction& x) {
      return x.kind == Kind::load && by_lane.stride(x.position) == Expr(1);
    });
    out.line(
        "static constexpr bool kInMemory = {}, kAlongRows = {}, kIsWeight = {}, kReadOnce = {};",
        in_memory, along_rows, use.is_weight, use.read_once);
    constexpr std::string_view kAt = "Index batch, Index row, Index chunk";
    if (in_memory) {
      out.block(fmt::format("CUPOLA_DEVICE Located locate({}) const", kAt),
                [&] { out.line("return {{{}}};", printer.locate_run(result)); });
      return;
    }
    out.block(fmt::format("CUPOLA_DEVICE void compute({}, auto* values) const", kAt), [&] {
      for (int i : code) printer.declare(i), printer.assign(i);
      printer.for_lanes(true, [&] { out.line("values[lane] = {};", printer.value(result)); });
    });
  });
}

}  // namespace cupola::cuda
