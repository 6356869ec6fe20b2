#include "fuse/program.h"

#include <algorithm>
#include <limits>

#include "base/check.h"

namespace cupola {
namespace {

using Kind = Instruction::Kind;

/// The instructions whose results or bound indices instruction `i` reads.
std::vector<int> reads_of(const Program& program, int i) {
  const Instruction& reader = program.code[i];
  std::vector<int> reads = reader.operands;
  for (int earlier = 0; earlier < i; ++earlier) {
    if (program.code[earlier].kind != Kind::bind) continue;
    const auto uses = [&](Expr e) { return e.depends_on(program.code[earlier].position); };
    if (uses(reader.position) || std::ranges::any_of(reader.guards, uses)) reads.push_back(earlier);
  }
  return reads;
}

}  // namespace

bool Program::can_fault() const {
  return std::ranges::find(code, Kind::bind, &Instruction::kind) != code.end();
}

Scalar identity(Op op, DType dtype) {
  if (is_float(dtype)) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    return op == Op::add ? 0 : op == Op::mul ? 1 : op == Op::min ? kInfinity : -kInfinity;
  }
  const bool is_signed = dtype != DType::boolean && dtype != DType::u8;
  const int64_t signed_max = std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
  const int64_t highest = is_signed ? signed_max : dtype == DType::u8 ? 255 : 1;
  switch (op) {
    case Op::add:
    case Op::bit_or: return int64_t{0};
    case Op::mul: return int64_t{1};
    case Op::min: return highest;
    case Op::max: return is_signed ? -highest - 1 : 0;
    case Op::bit_and: return is_signed ? -1 : highest;
    default: fail("{} cannot reduce", op);
  }
}

Program substitute(Program program, const ExprMap<Expr>& replacements) {
  for (Instruction& instruction : program.code) {
    instruction.position = substitute(instruction.position, replacements);
    for (Expr& guard : instruction.guards) guard = substitute(guard, replacements);
    std::erase_if(instruction.guards, [](Expr guard) { return guard.range().min >= 0; });
  }
  for (Store& store : program.stores) store.position = substitute(store.position, replacements);
  return program;
}

Program with_lanes(Program program, Expr Program::* axis, Expr width) {
  const Expr whole = program.*axis;
  const Expr run = Expr::index(whole.name(), extent(whole) / width);
  const Expr lane = Expr::index("lane", width);
  program = substitute(std::move(program), {{whole, run * width + lane}});
  program.*axis = run;
  program.lane = lane;
  program.lanes_split_columns = axis == &Program::column;
  for (Instruction& instruction : program.code) {
    for (Expr& guard : instruction.guards) {
      // Rounding down keeps the sign, and the lane drops out if no run straddles the boundary.
      if (guard.depends_on(lane) && !(guard / width).depends_on(lane)) guard = guard / width;
    }
  }
  return program;
}

Dependence::Dependence(const Program& program, Expr index) : index_(index) {
  const bool is_swept =
      index == program.column || (index == program.lane && program.lanes_split_columns);
  for (const Instruction& instruction : program.code) {
    const bool depends =
        !(instruction.kind == Kind::reduce && is_swept) &&
        ((*this)(instruction.position) || (*this)(instruction.guards) ||
         std::ranges::any_of(instruction.operands, [&](int i) { return (*this)(i); }));
    instructions_.push_back(depends);
    if (depends && instruction.kind == Kind::bind) bound_.push_back(instruction.position);
  }
}

bool Dependence::operator()(Expr expr) const {
  return expr.depends_on(index_) ||
         std::ranges::any_of(bound_, [&](Expr index) { return expr.depends_on(index); });
}

bool Dependence::operator()(const std::vector<Expr>& guards) const {
  return std::ranges::any_of(guards, [&](Expr guard) { return (*this)(guard); });
}

std::optional<Expr> Dependence::stride(Expr position) const {
  if (std::ranges::any_of(bound_, [&](Expr index) { return position.depends_on(index); })) {
    return std::nullopt;
  }
  return stride_along(position, index_);
}

std::vector<int> stages_of(const Program& program) {
  std::vector<int> stages;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    int stage = 0;
    for (int read : reads_of(program, i)) stage = std::max(stage, stages[read]);
    stages.push_back(stage + (program.code[i].kind == Kind::reduce ? 1 : 0));
  }
  return stages;
}

std::vector<int> closure(const Program& program, const std::vector<int>& roots,
                         const std::function<bool(int)>& is_known) {
  std::vector<bool> wanted(program.code.size());
  for (int root : roots) wanted[root] = true;
  std::vector<int> found;
  for (int i = static_cast<int>(wanted.size()) - 1; i >= 0; --i) {
    if (!wanted[i] || is_known(i)) continue;
    found.push_back(i);
    for (int read : reads_of(program, i)) wanted[read] = true;
  }
  std::ranges::reverse(found);
  return found;
}

}  // namespace cupola
