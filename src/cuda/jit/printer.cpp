#include "cuda/jit/printer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "base/check.h"
#include "cuda/jit/rounding.h"
#include "ir/builder.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

std::vector<Expr> expressions_of(const Program& program) {
  std::vector<Expr> all{extent(program.row), extent(program.column)};
  for (const Instruction& instruction : program.code) {
    all.push_back(instruction.position);
    if (instruction.kind == Kind::bind) all.push_back(extent(instruction.position));
    all.insert(all.end(), instruction.guards.begin(), instruction.guards.end());
  }
  for (const Store& store : program.stores) all.push_back(store.position);
  return all;
}

constexpr int64_t kMostShuffledBytes = 32;

/// An aligned run, and the place in it of each lane's element.
struct Shuffle {
  Expr start;
  Ints places;
};

/// If the lanes of a load read a whole run in another order, as they do in swapping pairs.
std::optional<Shuffle> as_shuffle(const Instruction& x, Expr lane, const Dependence& by_lane) {
  const auto is_bound = [&](Expr variable) { return variable != lane && by_lane(variable); };
  if (x.kind != Kind::load || !x.position.depends_on(lane) || by_lane(x.guards) ||
      std::ranges::any_of(x.position.variables(), is_bound)) {
    return std::nullopt;
  }
  const int64_t width = extent(lane).value();
  if (width == 1 || width * size_of(x.dtype) > kMostShuffledBytes) return std::nullopt;
  Shuffle shuffle{substitute(x.position, {{lane, 0}}), {}};
  for (int64_t own = 0; own < width; ++own) {
    const Expr place = substitute(x.position, {{lane, own}}) - shuffle.start;
    if (!place.is_constant()) return std::nullopt;
    shuffle.places.push_back(place.value());
  }
  const int64_t least = std::ranges::min(shuffle.places);
  shuffle.start = shuffle.start + least;
  for (int64_t& place : shuffle.places) place -= least;
  const bool is_whole =
      std::ranges::is_permutation(shuffle.places, identity_order(static_cast<int>(width)));
  return is_whole && is_multiple(shuffle.start, width) ? std::optional(shuffle) : std::nullopt;
}

}  // namespace

std::string literal_text(Scalar value, DType dtype) {
  const DType type = compute_type(dtype);
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return *integer == INT64_MIN ? "i64(1ull << 63)" : fmt::format("{}({}ll)", type, *integer);
  }
  const double given = std::get<double>(value);
  const double real = type == DType::f32 ? static_cast<float>(given) : given;
  if (std::isfinite(real)) return fmt::format("{}({:#})", type, real);
  return fmt::format("{}(__uint_as_float({:#x}))", type,
                     std::bit_cast<uint32_t>(static_cast<float>(real)));
}

Printer::Printer(const Program& program, Writer& writer)
    : program_(program),
      out_(writer),
      by_lane_(program, program.lane),
      width_(extent(program.lane).value()),
      kept_(program.code.size()) {
  std::set<Expr, Expr::Order> symbols;
  for (Expr expr : expressions_of(program)) {
    std::ranges::copy_if(expr.variables(), std::inserter(symbols, symbols.end()),
                         [](Expr variable) { return variable.kind() == Expr::Kind::symbol; });
  }
  symbols_.assign(symbols.begin(), symbols.end());
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].kind == Kind::bind) binders_[program.code[i].position] = i;
  }
}

void Printer::name_sizes(size_t first) {
  for (size_t i = 0; i < symbols_.size(); ++i)
    out_.line("const Index size{} = given{};", i, first + i);
}

std::string_view Printer::index_type() const {
  constexpr double kLimit = INT32_MAX - (1 << 20);  // A loop may overshoot its extent a little.
  std::set<Expr, Expr::Order> seen;
  const auto fits = [&](auto& self, Expr expr) -> bool {
    if (!seen.insert(expr).second) return true;
    double partial_sums = 0;
    for (const auto& [coefficient, monomial] : expr.terms()) {
      const auto largest =
          static_cast<double>(std::max(-monomial.range().min, monomial.range().max));
      partial_sums += std::abs(static_cast<double>(coefficient)) * largest;
    }
    return partial_sums < kLimit &&
           std::ranges::all_of(expr.operands(), [&](Expr operand) { return self(self, operand); });
  };
  const auto all_fit =
      std::ranges::all_of(expressions_of(program_), [&](Expr e) { return fits(fits, e); });
  return all_fit ? "i32" : "i64";
}

std::string Printer::variable(int instruction) const {
  return fmt::format("v{}{}", instruction, kept_[instruction] ? "[step]" : "");
}

std::string Printer::value(int instruction) const {
  return variable(instruction) + (by_lane_(instruction) ? "[lane]" : "");
}

std::string Printer::inline_index(Expr expr) const { return index(expr, nullptr); }

/// Chains of views share subexpressions so much that, spelled out, they can grow exponentially.
std::string Printer::index(Expr expr, Names* temporaries) const {
  if (temporaries && temporaries->contains(expr)) return temporaries->at(expr);
  std::vector<std::string> parts;
  std::string_view function;
  switch (expr.kind()) {
    case Expr::Kind::constant: return std::to_string(expr.value());
    case Expr::Kind::symbol:
      return fmt::format("size{}", std::ranges::find(symbols_, expr) - symbols_.begin());
    case Expr::Kind::index: return binders_.contains(expr) ? value(binders_.at(expr)) : expr.name();
    case Expr::Kind::sum:
      for (const auto& [coefficient, monomial] : expr.terms()) {
        const std::string factor = index(monomial, temporaries);
        parts.push_back(monomial == 1      ? std::to_string(coefficient)
                        : coefficient == 1 ? factor
                                           : fmt::format("{} * {}", coefficient, factor));
      }
      return fmt::format("{}", fmt::join(parts, " + "));
    case Expr::Kind::product: break;
    case Expr::Kind::quotient: function = "quotient"; break;
    case Expr::Kind::remainder: function = "residue"; break;
    case Expr::Kind::minimum: function = "op::min"; break;
    case Expr::Kind::maximum: function = "op::max"; break;
  }
  for (Expr operand : expr.operands())
    parts.push_back(operand == 0 ? "hidden_zero<>" : index(operand, temporaries));
  if (function.empty()) return fmt::format("{}", fmt::join(parts, " * "));

  const bool needs_floor =
      expr.kind() <= Expr::Kind::remainder && expr.operands()[0].range().min < 0;
  std::string text =
      fmt::format("{}{}<Index>({})", needs_floor ? "floor_" : "", function, fmt::join(parts, ", "));
  if (!temporaries) return text;
  const std::string name = fmt::format("t{}", temporaries->size());
  out_.line("const Index {} = {};", name, text);
  return (*temporaries)[expr] = name;
}

std::string Printer::condition(const std::vector<Expr>& guards, Names& temporaries) const {
  std::vector<std::string> tests;
  for (Expr guard : guards) tests.push_back(fmt::format("({} >= 0)", index(guard, &temporaries)));
  // With && each load would get a branch of its own, and wait for the one before it.
  return tests.empty() ? "true" : fmt::format("bool({})", fmt::join(tests, " & "));
}

/// Where the lanes' elements start, if they are adjacent and aligned.
std::optional<Expr> Printer::run_start(Expr position) const {
  if (width_ == 1 || by_lane_.stride(position) != Expr(1)) return std::nullopt;
  const Expr start = position - program_.lane;
  return is_multiple(start, width_) ? std::optional(start) : std::nullopt;
}

void Printer::for_lanes(bool needed, const std::function<void()>& body) {
  out_.block(
      needed ? fmt::format("CUPOLA_UNROLL for (Index lane = 0; lane < {}; ++lane)", width_) : "",
      body);
}

void Printer::declare(int instruction, int64_t steps) {
  const Instruction& x = program_.code[instruction];
  kept_[instruction] = steps > 0;
  out_.line("{} v{}{}{};", x.kind == Kind::bind ? "Index" : format_as(compute_type(x.dtype)),
            instruction, steps > 0 ? fmt::format("[{}]", steps) : "",
            by_lane_(instruction) ? fmt::format("[{}]", width_) : "");
}

std::string Printer::scalar(const Instruction& x, Names& temporaries) const {
  std::vector<std::string> operands;
  for (int operand : x.operands) operands.push_back(value(operand));
  std::string holds = condition(x.guards, temporaries);
  switch (x.kind) {
    case Kind::literal:
      if (x.literal == Scalar(int64_t{0}) && x.dtype != DType::boolean)
        return fmt::format("{}(hidden_zero<>)", x.dtype);
      return literal_text(x.literal, x.dtype);
    case Kind::index: return index(x.position, &temporaries);
    case Kind::inside: return holds;
    case Kind::load:
      return fmt::format("load_widened(in{} + ({}), {})", x.buffer, index(x.position, &temporaries),
                         holds);
    case Kind::apply:
      if ((x.op == Op::gelu || x.op == Op::sigmoid) &&
          is_coarse(program_, static_cast<int>(&x - program_.code.data())))
        return fmt::format("approximate_{}({})", x.op, operands[0]);
      return fmt::format(
          "op::{}{}({})", x.op,
          x.op == Op::cast || x.op == Op::quantize ? fmt::format("<{}>", x.dtype) : "",
          fmt::join(operands, ", "));
    case Kind::bind:
      return fmt::format("checked_index({}, {}, {}, fault)", operands[0],
                         index(extent(x.position), &temporaries), holds);
    case Kind::reduce: break;
  }
  fail("a reduction is more than one statement");
}

bool Printer::loads_run(int instruction) const {
  const Instruction& x = program_.code[instruction];
  return x.kind == Kind::load && !by_lane_(x.guards) && run_start(x.position);
}

std::string Printer::locate_run(int instruction) {
  const Instruction& x = program_.code[instruction];
  Names temporaries;
  const std::string start = index(x.position - program_.lane, &temporaries);
  return fmt::format("in{} + ({}), {}", x.buffer, start, condition(x.guards, temporaries));
}

bool Printer::stores_run(int output) const {
  const Store& store = program_.stores[output];
  return run_start(store.position) && !(store.scatter && by_lane_(store.scatter->condition));
}

void Printer::assign(int instruction) {
  const Instruction& x = program_.code[instruction];
  Names temporaries;
  if (loads_run(instruction)) {
    out_.block("", [&] {
      out_.line("load_widened({}, {});", variable(instruction), locate_run(instruction));
    });
  } else if (const std::optional<Shuffle> shuffle = as_shuffle(x, program_.lane, by_lane_)) {
    out_.block("", [&] {
      const std::string start = index(shuffle->start, &temporaries);
      const std::string holds = condition(x.guards, temporaries);
      out_.line("{} loaded[{}];", compute_type(x.dtype), width_);
      out_.line("load_widened(loaded, in{} + ({}), {});", x.buffer, start, holds);
      for (int64_t lane = 0; lane < width_; ++lane)
        out_.line("{}[{}] = loaded[{}];", variable(instruction), lane, shuffle->places[lane]);
    });
  } else if (x.kind == Kind::apply || x.kind == Kind::literal) {
    const std::string loop =
        fmt::format("CUPOLA_UNROLL for (int lane = 0; lane < {}; ++lane) ", width_);
    out_.line("{}{} = {};", by_lane_(instruction) ? loop : "", value(instruction),
              scalar(x, temporaries));
  } else {
    for_lanes(by_lane_(instruction),
              [&] { out_.line("{} = {};", value(instruction), scalar(x, temporaries)); });
  }
}

void Printer::store(int output) {
  const Store& store = program_.stores[output];
  const auto& scatter = store.scatter;
  const DType dtype = program_.outputs[output];
  const std::string stored = value(store.value);
  const std::string only_if = scatter ? fmt::format("if ({}) ", value(scatter->condition)) : "";
  const bool combines = scatter && scatter->combine != Op::copy;
  const bool lanes_differ = scatter && by_lane_(scatter->condition);
  Names temporaries;
  if (stores_run(output)) {
    out_.block("", [&] {
      const int source = combines ? store.value : before_rounding(program_, store.value);
      const bool quantizes = source != store.value && is_narrow(dtype);
      out_.line("{} stored[{}];", quantizes ? DType::f32 : compute_type(dtype), width_);
      for_lanes(true, [&] { out_.line("stored[lane] = {};", value(source)); });
      out_.line("{}{}(out{} + ({}), stored);", only_if,
                combines    ? fmt::format("atomic::{}", scatter->combine)
                : quantizes ? "store_quantized"
                            : "store_run",
                output, index(store.position - program_.lane, &temporaries));
    });
    return;
  }
  for_lanes(combines || lanes_differ || by_lane_(store.position) || by_lane_(store.value), [&] {
    const std::string to = fmt::format("out{}[{}]", output, index(store.position, &temporaries));
    if (combines) {
      out_.line("{}atomic::{}(&{}, {});", only_if, scatter->combine, to, stored);
    } else {
      out_.line("{}{} = narrow<{}>({});", only_if, to, dtype, stored);
    }
  });
}

}  // namespace cupola::cuda
