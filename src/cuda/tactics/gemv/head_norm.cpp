#include "cuda/tactics/gemv/head_norm.h"

#include <algorithm>
#include <bit>

namespace cupola::cuda::gemv {
namespace {

/// A block has at least so many lines, and a cluster of blocks at most so many.
constexpr int64_t kNarrowestHead = 16, kWidestHead = 512;

/// The lines that `count` columns from `first` on read, each with its product, in order.
std::vector<std::pair<Value, int64_t>> lines_of(const Member& member, int64_t first,
                                                int64_t count) {
  const std::string column = member.results[0].program.column.name();
  std::vector<std::pair<Value, int64_t>> lines;
  for (int64_t i = first; i < first + count; ++i) {
    for (const auto& [product, line] : member.taps)
      lines.emplace_back(product, line.evaluate({{column, i}}));
  }
  std::ranges::sort(lines);
  return lines;
}

}  // namespace

std::optional<Heads> squared_heads(const Graph& graph, Value reduction) {
  const Node &sum = graph[reduction],
             &square = graph[look_through_reshapes(graph, sum.operands[0])];
  if (sum.text("combine") != "add" || sum.type.dtype != DType::f32 ||
      sum.ints("axes") != Ints{sum.type.rank() - 1} || square.op != Op::mul ||
      square.operands[0] != square.operands[1]) {
    return std::nullopt;
  }
  const auto selects = [](const Node& node) {
    return node.op == Op::reshape || node.op == Op::permute || node.op == Op::slice ||
           (node.op == Op::cast && node.type.dtype == DType::f32);
  };
  const auto [width, most] = graph[sum.operands[0]].type.shape.back().range();
  const bool suits = graph[look_through(graph, square.operands[0], selects)].op == Op::matmul &&
                     width == most && kNarrowestHead <= width && width <= kWidestHead &&
                     std::has_single_bit<uint64_t>(width);
  return suits ? std::optional(Heads{square.operands[0], width}) : std::nullopt;
}

bool has_whole_heads(const Member& member, const Member& summed) {
  if (member.lines() != summed.lines() || summed.taps.size() != 1 ||
      member.lines() % member.head != 0)
    return false;
  const int64_t heads = member.lines() / member.head, columns = member.columns / heads;
  for (const Result& result : member.results) {
    const Program& program = result.program;
    const auto is_own = [&](int load) {
      return join_digits(program.code[load].position - program.row * heads) ==
             program.column / columns;
    };
    if (!std::ranges::all_of(result.squares, is_own)) return false;
  }
  for (int64_t head = 0; head < heads; ++head) {
    if (lines_of(member, head * columns, columns) !=
        lines_of(summed, head * member.head, member.head))
      return false;
  }
  return true;
}

}  // namespace cupola::cuda::gemv
