#include "cuda/tactics/gemv/members.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

#include "cuda/jit/generators.h"
#include "cuda/tactics/gemv/head_norm.h"
#include "cuda/tactics/gemv/matrix.h"
#include "fuse/rounding.h"

namespace cupola::cuda::gemv {
namespace {

using Kind = Instruction::Kind;

constexpr size_t kMostTaps = 4;

/// One output, lowered, with the products and any reduction as inputs.
class Output {
 public:
  Output(const Emitter& emitter, const Values& products, Value output, Subgraph subgraph, Expr rows,
         int64_t width)
      : graph_(emitter.graph()),
        products_(products),
        output_(output),
        subgraph_(std::move(subgraph)),
        program_(lower(subgraph_.graph)),
        row_(Expr::index("row", rows)),
        width_(width) {}

  /// With a result for each element, or else for each half of a pair.
  [[nodiscard]] std::optional<Member> member() const {
    const Expr column = Expr::index("column", width_);
    if (const std::optional<Result> whole = result(column, column)) return member_of({*whole});
    const int64_t apart = partners_apart(column);
    if (apart == 0 || width_ % (2 * apart) != 0) return std::nullopt;
    const Expr pair = Expr::index("column", width_ / 2);
    const Expr first = pair / apart * (2 * apart) + pair % apart;
    const std::optional<Result> low = result(pair, first), high = result(pair, first + apart);
    return low && high ? member_of({*low, *high}) : std::nullopt;
  }

 private:
  [[nodiscard]] bool reads_product(const Instruction& x) const {
    return x.kind == Kind::load && std::ranges::count(products_, subgraph_.leaves[x.buffer]) > 0;
  }

  [[nodiscard]] bool reads_reduction(const Instruction& x) const {
    return x.kind == Kind::load && graph_[subgraph_.leaves[x.buffer]].op == Op::reduce;
  }

  [[nodiscard]] Tap tap_of(const Instruction& load) const {
    const Value product = subgraph_.leaves[load.buffer];
    return {product, join_digits(load.position - row_ * graph_[product].type.shape.back())};
  }

  [[nodiscard]] Program program_at(Expr column, Expr element) const {
    return over_rows_and_columns(program_, row_, column, row_ * width_ + element);
  }

  static bool depends_only_on(Expr line, Expr column) {
    return std::ranges::all_of(line.variables(), [&](Expr each) { return each == column; });
  }

  /// For the `element` of a row that a `column` stands for. None unless all columns read alike.
  [[nodiscard]] std::optional<Result> result(Expr column, Expr element) const {
    Result result{output_, subgraph_, program_at(column, element), {}};
    for (int i = 0; i < std::ssize(result.program.code); ++i) {
      const Instruction& x = result.program.code[i];
      if (!reads_product(x) && !reads_reduction(x)) continue;
      if (std::ranges::any_of(x.guards, [](Expr guard) { return is_less(guard, 0); })) {
        result.sums[i] = std::nullopt;
      } else if (!x.guards.empty() ||
                 (reads_product(x) && !depends_only_on(tap_of(x).line, column))) {
        return std::nullopt;
      } else if (reads_product(x)) {
        result.sums[i] = tap_of(x);
      } else {
        result.squares.insert(i);
      }
    }
    return result;
  }

  /// The least distance between two columns of one product that the first element might read.
  [[nodiscard]] int64_t partners_apart(Expr column) const {
    std::set<std::pair<Value, int64_t>> lines;
    for (const Instruction& x : program_at(column, column).code) {
      if (!reads_product(x)) continue;
      const auto [product, line] = tap_of(x);
      if (!depends_only_on(line, column)) return 0;
      lines.emplace(product, line.evaluate({{column.name(), 0}}));
    }
    std::set<int64_t> distances;
    for (const auto& [product, line] : lines) {
      const auto next = lines.upper_bound({product, line});
      if (next != lines.end() && next->first == product) distances.insert(next->second - line);
    }
    return distances.empty() ? 0 : *distances.begin();
  }

  static std::optional<Member> member_of(std::vector<Result> results) {
    std::vector<Tap> taps;
    for (const Result& result : results) {
      for (const auto& [instruction, tap] : result.sums) {
        if (tap && std::ranges::count(taps, *tap) == 0) taps.push_back(*tap);
      }
    }
    if (!std::has_single_bit(taps.size()) || taps.size() > kMostTaps) return std::nullopt;
    return Member{extent(results[0].program.column).value(), taps, std::move(results)};
  }

  const Graph& graph_;
  const Values& products_;
  Value output_;
  Subgraph subgraph_;
  Program program_;
  Expr row_;
  int64_t width_;
};

std::optional<Member> find_member(const Problem& problem, const Emitter& emitter,
                                  const Values& products, Value output, Expr rows) {
  const Node& node = emitter.graph()[output];
  const Value written = node.op == Op::scatter ? node.operands.back() : output;
  const Expr elements = emitter.graph()[written].type.elements();
  const int64_t width = elements.evaluate(problem.usual) / rows.evaluate(problem.usual);
  if (width == 0 || rows * width != elements) return std::nullopt;
  const auto is_reduction = [&](Value value) { return emitter.graph()[value].op == Op::reduce; };
  Values given = products, reductions;
  std::ranges::copy_if(std::views::iota(0, emitter.graph().size()), std::back_inserter(given),
                       is_reduction);
  Subgraph subgraph = emitter.remainder({output}, given);
  std::ranges::copy_if(subgraph.leaves, std::back_inserter(reductions), is_reduction);
  std::optional<Member> member =
      Output(emitter, products, output, std::move(subgraph), rows, width).member();
  if (!member || reductions.empty()) return member;

  const std::optional<Heads> heads = squared_heads(emitter.graph(), reductions[0]);
  if (!heads || reductions.size() > 1) return std::nullopt;
  const std::optional<Member> summed =
      find_member(problem, emitter, products, heads->elements, rows);
  member->head = heads->width;
  return summed && has_whole_heads(*member, *summed) ? member : std::nullopt;
}

/// The column of `member` at which `other` starts, if each has one tap, and the one's lines are a
/// stretch of the other's. So it is with the keys among the results of one layer for Q, K and V.
std::optional<int64_t> start_within(const Member& member, const Member& other) {
  const Tap &whole = member.taps[0], &part = other.taps[0];
  const Expr start = part.line - other.results[0].program.column;
  const bool is_stretch = member.taps.size() == 1 && other.taps.size() == 1 &&
                          whole == Tap{part.product, member.results[0].program.column} &&
                          start.is_constant() && start.value() + other.columns <= member.columns;
  return is_stretch ? std::optional(start.value()) : std::nullopt;
}

/// Gives the results of `other` to `member`, if that has the sums for them.
bool absorb(Member& member, const Member& other) {
  const auto is_known = [&](const Tap& tap) { return std::ranges::count(member.taps, tap) > 0; };
  if (other.head > 0 && (other.head != member.head || other.taps.size() != member.taps.size()))
    return false;
  const bool is_alike =
      member.columns == other.columns && std::ranges::all_of(other.taps, is_known);
  const std::optional<int64_t> first = is_alike ? std::nullopt : start_within(member, other);
  if (!is_alike && (!first || other.head > 0)) return false;
  for (Result result : other.results) {
    for (auto& [instruction, tap] : result.sums) {
      if (first && tap) tap = member.taps[0];
    }
    result.first = first;
    member.results.push_back(std::move(result));
  }
  return true;
}

/// The sum that the instruction `load` stands for. Unlike a stored one, it has yet to be rounded.
std::string spell_sum(const Program& program, int load, std::ptrdiff_t tap) {
  const auto sees_it = [&](const Instruction& x) {
    return x.kind == Kind::apply && sees_rounding(x.op) && std::ranges::count(x.operands, load) > 0;
  };
  const bool rounds = std::ranges::any_of(program.code, sees_it);
  return fmt::format("op::cast<{}>(sums[{}])", rounds ? program.code[load].dtype : DType::f32, tap);
}

/// Its operands are loaded before the product, and stay as they are until it is done, since
/// widening them would wait for them.
std::string print_store(Instantiation& text, std::string_view name, const Result& result,
                        const std::vector<Tap>& taps) {
  const Program& program = result.program;
  std::vector<int> code, early;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (result.sums.contains(i) || result.squares.contains(i)) continue;
    code.push_back(i);
    if (is_plain_load(program, i) && program.code[i].guards.empty()) early.push_back(i);
  }
  Writer& out = text.out();
  const auto keep_to_columns = [&] {
    if (!result.first) return;
    out.line("column -= {};", *result.first);
    out.line("if (column < 0 || column >= {}) return;", extent(program.column));
  };
  const auto finish = [&](Printer& printer) {
    keep_to_columns();
    for (int i = 0; i < std::ssize(program.code); ++i) {
      printer.declare(i);
      if (const auto sum = result.sums.find(i); sum != result.sums.end()) {
        const auto tap = std::ranges::find(taps, sum->second);
        out.line("v{} = {};", i, sum->second ? spell_sum(program, i, tap - taps.begin()) : "0");
      } else if (result.squares.contains(i)) {
        out.line("v{} = sums[{}];", i, taps.size());
      } else if (std::ranges::count(early, i) > 0) {
        out.line("v{0} = widen(loaded{0});", i);
      } else {
        printer.assign(i);
      }
    }
    printer.store(0);
  };
  return text.functor(name, program, code, result.subgraph, {result.output}, [&](Printer& printer) {
    for (int i : early) out.line("{} loaded{};", program.inputs[program.code[i].buffer], i);
    out.block("CUPOLA_DEVICE void load(Index row, Index column)", [&] {
      keep_to_columns();
      for (int i : early) {
        const Instruction& x = program.code[i];
        out.line("loaded{} = in{}[{}];", i, x.buffer, printer.inline_index(x.position));
      }
    });
    out.block("CUPOLA_DEVICE void finish(Index row, Index column, const f32* sums) const",
              [&] { finish(printer); });
  });
}

}  // namespace

std::vector<Member> find_members(const Problem& problem, const Emitter& emitter,
                                 const Values& products, const Values& outputs, Expr rows) {
  std::vector<Member> singles, members;
  for (Value output : outputs) {
    std::optional<Member> own = find_member(problem, emitter, products, output, rows);
    if (!own) return {};
    singles.push_back(std::move(*own));
  }
  std::ranges::stable_sort(singles, std::greater(),
                           [](const Member& each) { return std::pair(each.lines(), each.head); });
  for (Member& single : singles) {
    const auto absorbs = [&](Member& member) { return absorb(member, single); };
    if (std::ranges::find_if(members, absorbs) == members.end())
      members.push_back(std::move(single));
  }
  return members;
}

std::string print_stores(Instantiation& text, std::string_view name, const Member& member) {
  std::vector<std::string> types, stores;
  for (const Result& result : member.results) {
    types.push_back(fmt::format("{}Store{}", name, types.size()));
    stores.push_back(print_store(text, types.back(), result, member.taps));
  }
  return fmt::format("gemv::Stores<{}>{{{}}}", fmt::join(types, ", "), fmt::join(stores, ", "));
}

std::string print_line(const Member& member, const Tap& tap) {
  Writer unused;
  const Printer printer(member.results[0].program, unused);
  return fmt::format("[](Index column) -> Index {{ return {}; }}", printer.inline_index(tap.line));
}

}  // namespace cupola::cuda::gemv
