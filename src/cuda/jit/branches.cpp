#include "cuda/jit/branches.h"

#include <algorithm>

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
      if (is_branch_[i]) {
        branch(i, known);
      } else {
        printer_.assign(i);
      }
      known[i] = true;
    }
  }

 private:
  void branch(int select, const std::vector<bool>& known) {
    const std::vector<int>& operands = program_.code[select].operands;
    const auto arm = [&](int chosen) {
      print({chosen}, known);
      printer_.for_lanes(printer_.varies_by_lane(select), [&] {
        out_.line("{} = {};", printer_.value(select), printer_.value(chosen));
      });
    };
    out_.block("", [&] {
      print({operands[0]}, known);
      out_.block(fmt::format("if ({})", printer_.value(operands[0])), [&] { arm(operands[1]); });
      out_.block("else", [&] { arm(operands[2]); });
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

void print_with_branches(const Program& program, const std::vector<int>& roots,
                         std::vector<bool> known, Printer& printer, Writer& out) {
  BranchPrinter(program, printer, out).print(roots, std::move(known));
}

}  // namespace cupola::cuda
