#include "cuda/tactics/gemv/prologue.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cuda/jit/generators.h"
#include "cuda/jit/held_row.h"
#include "cuda/tactics/common/factors.h"

namespace cupola::cuda::gemv {
namespace {

constexpr int64_t kRun = 8;
/// The most runs of a row that a thread holds, and the most threads that take a row.
constexpr int64_t kMostRuns = 8;
constexpr int kLargestTeam = 512;

/// Whether the graph's reductions are over the last axis of `shape`, and stay in their rows.
bool keeps_to_rows(const Graph& graph, const Shape& shape) {
  std::vector<bool> follows;
  for (const Node& node : graph.nodes) {
    const bool is_reduction = node.op == Op::reduce;
    follows.push_back(is_reduction ||
                      std::ranges::any_of(node.operands, [&](Value v) { return follows[v]; }));
    if (is_reduction) {
      const Ints last{std::ssize(shape) - 1};
      if (graph[node.operands[0]].type.shape != shape || node.ints("axes") != last) return false;
    } else if (follows.back() && category(node.op) != Category::scalar &&
               (node.op != Op::broadcast || node.type.shape != shape)) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::optional<Prologue> find_prologue(const Emitter& emitter, const Layers& layers) {
  const Graph& graph = emitter.graph();
  Values roots = layers.stored_before;
  roots.push_back(look_through_reshapes(graph, layers.input));
  const Shape& shape = graph[roots.back()].type.shape;
  Subgraph subgraph = emitter.remainder(roots);
  const bool reduces = std::ranges::count(subgraph.graph.nodes, Op::reduce, &Node::op) > 0;
  const auto differs = [&](Value root) { return graph[root].type.shape != shape; };
  if (std::ranges::any_of(roots, differs) || !keeps_to_rows(subgraph.graph, shape) ||
      (reduces && shape.back() != layers.depth) || team_for(kLargestTeam, 1, layers.depth) == 0) {
    return std::nullopt;
  }
  Program program = lower(subgraph.graph);
  if (!reduces) {
    const Expr row = Expr::index("row", layers.rows), column = Expr::index("column", layers.depth);
    program = over_rows_and_columns(program, row, column, row * layers.depth + column);
  }
  return Prologue{std::move(subgraph), with_lanes(program, &Program::column, kRun)};
}

int team_for(int threads, int64_t rows, int64_t depth) {
  const int64_t runs = depth / kRun;
  const auto widest = static_cast<int>(std::bit_ceil<uint64_t>(runs));
  int team = std::max(threads / static_cast<int>(std::bit_ceil<uint64_t>(rows)), 32);
  while (team < threads && tiles_over(runs, team) > kMostRuns / 2) team *= 2;
  return tiles_over(runs, team) > kMostRuns ? 0 : std::min(team, widest);
}

Operand compute_apart(Emitter& emitter, const Prologue& prologue, const Layers& layers) {
  const Type& type = emitter.graph()[layers.input].type;
  const int team = team_for(kLargestTeam, 1, layers.depth);
  const Operand input = emitter.scratch(type.bytes());
  Instantiation text(emitter);
  text.describe("gemv", "input");
  text.include("gemv/input.cuh");
  text.config(type.dtype, {{"kDepth", layers.depth}}, {});
  const std::string functor = print_prologue(text, prologue, layers, team, team);
  const std::string to = text.pointer(format_as(type.dtype), input);
  Writer& out = text.out();
  std::move(text).launch(layers.rows, {team, 0}, [&] {
    out.line("gemv::compute_row<Config>({}, {}, {});", kOwnTile, functor, to);
  });
  return input;
}

std::string print_prologue(Instantiation& text, const Prologue& prologue, const Layers& layers,
                           int threads, int team) {
  const Program& program = prologue.program;
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  const Dependence by_row(program, program.row);
  std::vector<int> weights = code;
  std::erase_if(weights, [&](int i) {
    return !is_plain_load(program, i) || by_row(i) ||
           !text.emitter().is_weight(prologue.subgraph.leaves[program.code[i].buffer]);
  });

  Writer& out = text.out();
  const auto members = [&](Printer& printer) {
    HeldRow row(program, printer, out, team);
    out.line("using Threads = Teams<{}, {}, 1>;", threads, team);
    row.declare(weights);
    out.block("CUPOLA_DEVICE void prefetch()", [&] { row.load(weights); });
    const auto store = [&] {
      out.line("f32 input[{}];", kRun);
      printer.for_lanes(
          true, [&] { out.line("input[lane] = {};", printer.value(program.stores.back().value)); });
      out.line("if (keeps) store_run(to + column * {}, input);", kRun);
      for (int i = 0; i < std::ssize(layers.stored_before); ++i) {
        out.block("if (stores)", [&] { printer.store(i); });
      }
    };
    out.block(
        "CUPOLA_DEVICE void compute(Index row, Config::Element* to, bool keeps, bool stores) const",
        [&] { row.compute(store); });
  };
  return text.functor("Prologue", program, code, prologue.subgraph, layers.stored_before, members);
}

}  // namespace cupola::cuda::gemv
