#include "cuda/jit/branches.h"

#include <algorithm>

#include "cuda/jit/generators.h"

namespace cupola::cuda {
namespace {

/// With fewer, it is faster to have every part's load in flight at once.
constexpr int kManyParts = 8;

class BranchPrinter {
 public:
  BranchPrinter(const Program& program, Printer& printer, Writer& out)
      : program_(program), is_branch_(branches_of(program)), printer_(printer), out_(out) {}

  /// What is computed here stays in this scope, so `known` is a copy.
  void print(const std::vector<int>& roots, std::vector<bool> known) {
    std::vector<int> needed;
    const auto stops_at = [&](int i) {
      if (!known[i]) needed.push_back(i);
      return known[i] || is_branch_[i];
    };
    closure(program_, roots, stops_at);
    std::ranges::sort(needed);
    for (int i : needed) {
      printer_.declare(i);
      if (!is_branch_[i]) {
        printer_.assign(i);
      } else if (is_one_load(i)) {
        load(i, known);
      } else {
        branch(i, known, [&](int arm) { compute(i, arm, known); });
      }
      known[i] = true;
    }
  }

 private:
  void branch(int select, const std::vector<bool>& known, const std::function<void(int)>& take) {
    const std::vector<int>& operands = program_.code[select].operands;
    out_.block("", [&] {
      print({operands[0]}, known);
      out_.block(fmt::format("if ({})", printer_.value(operands[0])), [&] { take(operands[1]); });
      out_.block("else", [&] { take(operands[2]); });
    });
  }

  void compute(int select, int arm, const std::vector<bool>& known) {
    print({arm}, known);
    printer_.for_lanes(printer_.varies_by_lane(select),
                       [&] { out_.line("{} = {};", printer_.value(select), printer_.value(arm)); });
  }

  /// Whether each way through a tree ends in one access to memory.
  [[nodiscard]] bool is_one_load(int i) const {
    const std::vector<int>& operands = program_.code[i].operands;
    if (is_branch_[i]) return is_one_load(operands[1]) && is_one_load(operands[2]);
    return is_plain_load(program_, i) && (extent(program_.lane) == 1 || printer_.loads_run(i));
  }

  /// Only the address is found in branches, so the threads of a warp wait for memory together.
  void load(int select, const std::vector<bool>& known) {
    const std::function<void(int)> locate = [&](int i) {
      if (is_branch_[i]) return branch(i, known, locate);
      out_.line("from = or_zeros({});", printer_.locate_run(i));
    };
    out_.block("", [&] {
      out_.line("const {}* from;", program_.code[select].dtype);
      locate(select);
      if (printer_.varies_by_lane(select)) {
        out_.line("load_widened({}, from, true);", printer_.variable(select));
      } else {
        out_.line("{} = widen(*from);", printer_.variable(select));
      }
    });
  }

  const Program& program_;
  const std::vector<bool> is_branch_;
  Printer& printer_;
  Writer& out_;
};

}  // namespace

std::vector<bool> branches_of(const Program& program) {
  const std::vector<Instruction>& code = program.code;
  std::vector<bool> is_branch(code.size());
  if (!program.column_shape.empty() || program.stores[0].scatter) return is_branch;

  std::vector<int> parts(code.size(), 1);
  for (size_t i = 0; i < code.size(); ++i) {
    const std::vector<int>& operands = code[i].operands;
    if (code[i].op == Op::where && code[operands[0]].kind == Instruction::Kind::inside) {
      parts[i] = std::min(parts[operands[1]] + parts[operands[2]], kManyParts);
    }
  }
  const Dependence by_lane(program, program.lane);
  for (size_t i = code.size(); i-- > 0;) {
    if (parts[i] < kManyParts) continue;
    is_branch[i] = !by_lane(code[i].operands[0]);
    for (int arm : {code[i].operands[1], code[i].operands[2]}) {
      if (parts[arm] > 1) parts[arm] = kManyParts;
    }
  }
  return is_branch;
}

std::optional<int> width_for_branches(const Program& program, int width) {
  const auto with = [&](int lanes) {
    return branches_of(with_lanes(program, &Program::row, lanes));
  };
  const std::vector<bool> all = branches_of(program);
  if (std::ranges::count(all, true) == 0) return std::nullopt;
  while (width > 1 && with(width) != all) width /= 2;
  return width;
}

Program with_spread_lanes(Program program, int axis, int width) {
  const std::span<const Expr> shape = program.row_shape;
  const Expr line = element_count(shape.subspan(axis)), share = ceil_div(line, width);
  const Expr row =
      Expr::index(program.row.name(), element_count(shape.first(axis)) * share * width);
  const Expr run = row / width, place = min(row % width * share + run % share, line - 1);
  program = substitute(program, {{program.row, run / share * line + place}});
  program.row = row;
  return with_lanes(program, &Program::row, width);
}

std::optional<int> axis_for_branches(const Program& program, int width) {
  constexpr int64_t kShortestShare = 32;
  const std::vector<bool> all = branches_of(program);
  for (int axis = 1; axis < std::ssize(program.row_shape); ++axis) {
    const Expr line = element_count(std::span(program.row_shape).subspan(axis));
    if (line.range().min < kShortestShare * width) break;
    if (branches_of(with_spread_lanes(program, axis, width)) == all) return axis;
  }
  return std::nullopt;
}

void print_with_branches(const Program& program, const std::vector<int>& roots,
                         std::vector<bool> known, Printer& printer, Writer& out) {
  BranchPrinter(program, printer, out).print(roots, std::move(known));
}

}  // namespace cupola::cuda
