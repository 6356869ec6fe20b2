#include "cuda/jit/held_row.h"

#include <algorithm>

#include "cuda/jit/generators.h"

namespace cupola::cuda {

using Kind = Instruction::Kind;

HeldRow::HeldRow(const Program& program, Printer& printer, Writer& out, int team)
    : program_(program),
      printer_(printer),
      out_(out),
      by_column_(program, program.column),
      columns_(extent(program.column).value()),
      team_(team),
      is_declared_(program.code.size()) {}

bool HeldRow::is_swept(int instruction) const {
  return by_column_(instruction) || printer_.varies_by_lane(instruction);
}

void HeldRow::declare(const std::vector<int>& instructions) {
  for (int i : instructions) {
    printer_.declare(i, is_swept(i) ? ceil_div(columns_, team_).value() : 0);
    is_declared_[i] = true;
  }
}

/// Threads past the row's end repeat its last column, as a branch would keep their loads apart.
void HeldRow::load(const std::vector<int>& loads) {
  for (int i : loads) {
    if (!is_swept(i)) printer_.assign(i);
  }
  for_steps([&] {
    out_.line("const Index column = op::min<Index>(step * {} + Threads::member(), {});", team_,
              columns_ - 1);
    for (int i : loads) {
      if (is_swept(i)) printer_.assign(i);
    }
  });
}

void HeldRow::compute(const std::function<void()>& store) {
  std::vector<int> loads, stored;
  for (int i = 0; i < std::ssize(program_.code); ++i) {
    if (!is_declared_[i] && is_plain_load(program_, i)) loads.push_back(i);
  }
  declare(loads);
  load(loads);

  const std::vector<int> stages = stages_of(program_);
  for (int stage = 1; stage <= std::ranges::max(stages); ++stage) {
    std::vector<int> reductions;
    for (int i = 0; i < std::ssize(stages); ++i) {
      if (stages[i] == stage && program_.code[i].kind == Kind::reduce) reductions.push_back(i);
    }
    reduce(reductions);
  }
  // A scatter's indices are in no store's value, and a fault is reported even if none is used.
  for (int i = 0; i < std::ssize(program_.code); ++i) stored.push_back(i);
  sweep(stored, store);
}

void HeldRow::reduce(const std::vector<int>& reductions) {
  std::vector<int> summands;
  for (int i : reductions) {
    const Instruction& x = program_.code[i];
    summands.push_back(x.operands[0]);
    out_.line("Reduction<{1}, op::{0}<{1}>, {2}> r{3}({4});", x.op, compute_type(x.dtype),
              extent(program_.lane), i, literal_text(identity(x.op, x.dtype), x.dtype));
  }
  sweep(summands, [&] {
    printer_.for_lanes(true, [&] {
      for (int i : reductions) {
        out_.line("r{}.take(lane, {});", i, printer_.value(program_.code[i].operands[0]));
      }
    });
  });
  declare(reductions);
  for (int i : reductions) out_.line("v{0} = r{0}.total<Threads, 0>();", i);
}

void HeldRow::sweep(const std::vector<int>& roots, const std::function<void()>& then) {
  const std::vector<int> code = closure(program_, roots, [&](int i) { return is_declared_[i]; });
  declare(code);
  for (int i : code) {
    if (!is_swept(i)) printer_.assign(i);
  }
  for_steps([&] {
    out_.line("const Index column = step * {} + Threads::member();", team_);
    out_.block(columns_ % team_ == 0 ? "" : fmt::format("if (column < {})", columns_), [&] {
      for (int i : code) {
        if (is_swept(i)) printer_.assign(i);
      }
      then();
    });
  });
}

void HeldRow::for_steps(const std::function<void()>& body) {
  out_.block(fmt::format("CUPOLA_UNROLL for (Index step = 0; step < {}; ++step)",
                         ceil_div(columns_, team_)),
             body);
}

}  // namespace cupola::cuda
