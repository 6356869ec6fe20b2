#include "cuda/tactics/attention/scorer.h"

#include <algorithm>
#include <set>

#include "cuda/jit/epilogue.h"
#include "ir/edit.h"
#include "ir/masking.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;
using Form = AttentionTiling::Form;

/// How many values of a load a thread holds for each row: through all the strips, and from before
/// a strip's product.
constexpr int64_t kMostKept = 16, kMostEarly = 4;
/// Roughly what a load costs, with its address, and the registers for those that are on their way.
constexpr int kLoadInstructions = 8, kWorkingRegisters = 16;

/// The edit's result for `products`. Its terms are first stored, as it may read an element often.
Value edited(Emitter& emitter, const Node& attention, const Masking& masking, Value products) {
  Builder& b = emitter.builder();
  const double scale = attention.real("scale");
  for (Value term : masking.terms) {
    if (!emitter.view(term)) emitter.dense(term);
  }
  if (scale != 1) products = b.add(Op::mul, {products, b.literal(scale, b.type(products))});
  return with_edit_as_bias(b, masking, products).bias.value();
}

bool is_written_out(Emitter& emitter, Value bias) {
  const Graph& graph = emitter.graph();
  const auto is_reduction = [](const Node& node) { return node.op == Op::reduce; };
  const Value source = look_through_views(graph, bias);
  return graph[source].op != Op::input && category(graph[source].op) != Category::leaf &&
         graph[source].type.elements() == graph[bias].type.elements() && !emitter.is_weight(bias) &&
         std::ranges::none_of(emitter.remainder({bias}).graph.nodes, is_reduction);
}

}  // namespace

std::optional<Scorer> Scorer::of(Emitter& emitter, const Node& attention) {
  Builder& b = emitter.builder();
  const Masking masking = Masking::of(emitter.graph(), attention);
  if (!masking.edit && !(masking.bias && is_written_out(emitter, *masking.bias)))
    return std::nullopt;
  std::optional<Value> products;
  if (masking.edit) products = b.literal(0, products_type(*masking.edit));
  const Value result = products ? edited(emitter, attention, masking, *products) : *masking.bias;

  const Shape shape = b.shape(result);
  const Shape at{Expr::index("batch", shape[0]), Expr::index("head", shape[1]),
                 Expr::index("query", shape[2]), Expr::index("key", shape[3])};
  Part part = lower_part(emitter, {result}, products ? Values{*products} : Values{},
                         flatten(at, shape), at[3]);
  Store& store = part.program.stores[0];
  store.position = 0;
  // A bias is rounded as if it were stored. Its lowest values can absorb others, or overflow.
  if (!products && is_half(b.dtype(result))) {
    part.program.code.push_back({Kind::apply, b.dtype(result), Op::cast, {store.value}});
    store.value = static_cast<int>(part.program.code.size()) - 1;
  }
  return Scorer(std::move(part), products);
}

bool Scorer::is_product(const Instruction& x) const {
  return x.kind == Kind::load && part_.subgraph.leaves[x.buffer] == products_;
}

std::vector<int> Scorer::code(const Program& program) const {
  return closure(program, {program.stores[0].value},
                 [&](int i) { return is_product(program.code[i]); });
}

Scorer::Schedule Scorer::schedule(const AttentionTiling& t) const {
  const int columns = t.form == Form::fma ? 16 : 8, width = t.form == Form::fma ? 1 : 2;
  const int steps = t.keys / t.key_warps / columns;
  const Expr keys = extent(part_.program.row), tiles = max(ceil_div(keys, t.keys), 1);
  const Expr strip = Expr::index("strip", tiles * t.key_warps), step = Expr::index("step", steps);
  const Expr column = Expr::index("column", columns),
             key = (strip * steps + step) * columns + column;

  Program program = substitute(part_.program, {{part_.program.row, key}});
  for (Instruction& x : program.code) {
    if (is_product(x)) {
      x.position = key;
    } else if ((x.kind == Kind::load || x.kind == Kind::bind) && tiles * t.keys != keys) {
      x.guards.push_back(keys - 1 - key);
    }
  }
  program.row = column;
  Schedule schedule{with_lanes(program, &Program::row, width), steps};
  schedule.phases.resize(program.code.size(), Phase::finish);
  schedule.distinct.resize(program.code.size());

  const Dependence by_strip(schedule.program, strip),
      by_lane(schedule.program, schedule.program.lane);
  for (int i : code(schedule.program)) {
    const Instruction& x = schedule.program.code[i];
    if (x.kind != Kind::load) continue;
    std::set<Expr, Expr::Order> places;
    for (int own = 0; own < steps; ++own) places.insert(substitute(x.position, {{step, own}}));
    const bool is_direct = closure(schedule.program, {i}, [](int) { return false; }).size() == 1;
    const auto by_step = [&](Expr guard) { return guard.depends_on(step); };
    schedule.distinct[i] = is_direct && std::ranges::none_of(x.guards, by_step)
                               ? static_cast<int>(places.size())
                               : steps;
    const int held = schedule.distinct[i] * (by_lane(i) ? width : 1);
    if (!is_direct || t.form == Form::fma) continue;
    if (!by_strip(i) && tiles != 1 && held <= kMostKept) {
      schedule.phases[i] = Phase::start;
    } else if (held <= kMostEarly) {
      schedule.phases[i] = Phase::load;
    }
  }
  return schedule;
}

ScorerCost Scorer::cost(const AttentionTiling& tiling) const {
  const auto [program, steps, phases, distinct] = schedule(tiling);
  const auto width = static_cast<int>(extent(program.lane).value());
  const Dependence by_lane(program, program.lane);
  Graph work = part_.subgraph.graph;
  std::erase_if(work.nodes, [](const Node& node) { return category(node.op) == Category::view; });
  ScorerCost cost{.instructions = instructions_in(work) + 2.};
  for (int i : code(program)) {
    if (phases[i] != Phase::start)
      cost.instructions += 1. * kLoadInstructions * distinct[i] / (steps * width);
    if (phases[i] != Phase::finish) {
      cost.row_registers += distinct[i] * (by_lane(i) ? width : 1);
    } else if (distinct[i] > 0) {
      cost.registers = kWorkingRegisters;
    }
  }
  return cost;
}

std::string Scorer::print(Instantiation& text, const AttentionTiling& tiling) const {
  const Schedule s = schedule(tiling);
  const std::vector<int> own = code(s.program);
  Writer& out = text.out();
  return text.functor("Scorer", s.program, own, part_.subgraph, {}, [&](Printer& printer) {
    const auto print_early = [&](std::string_view name, Phase phase) {
      out.block(fmt::format("CUPOLA_DEVICE void {}()", name), [&] {
        out.block(fmt::format("CUPOLA_UNROLL for (int step = 0; step < {}; ++step)", s.steps), [&] {
          for (int i : own) {
            if (s.phases[i] == phase) printer.assign(i);
          }
        });
      });
    };
    out.line("Index batch, head, query, column, strip;");
    for (int i : own) {
      if (s.phases[i] != Phase::finish) printer.declare(i, s.steps);
    }
    print_early("start", Phase::start);
    print_early("load", Phase::load);
    out.line("template <class Real>");
    out.block(
        "CUPOLA_DEVICE void finish(int step, const Real* products, Real* results) const", [&] {
          for (int i = 0; i < std::ssize(s.program.code); ++i) {
            if (!is_product(s.program.code[i])) continue;
            printer.declare(i);
            printer.for_lanes(true, [&] { out.line("{} = products[lane];", printer.value(i)); });
          }
          for (int i : own) {
            if (s.phases[i] == Phase::finish) printer.declare(i), printer.assign(i);
          }
          printer.for_lanes(true, [&] {
            out.line("results[lane] = attention::to_bias<Real>({});",
                     printer.value(s.program.stores[0].value));
          });
        });
  });
}

}  // namespace cupola::cuda
