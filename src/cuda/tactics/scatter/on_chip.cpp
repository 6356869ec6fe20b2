// Scatters whose updates meet in shared memory.

#include <algorithm>
#include <numeric>

#include "cuda/jit/parts.h"
#include "cuda/tactics/scatter/forms.h"
#include "cuda/tactics/scatter/shared_axes.h"

namespace cupola::cuda {
namespace {

/// A functor that applies one update to its `out0`.
std::string print_update(Instantiation& text, Value scatter, const Graph& graph) {
  const Subgraph whole =
      extract(graph, {scatter}, [&](Value v) { return graph[v].op == Op::input; });
  const Program program = with_lanes(lower(whole.graph), &Program::row, 1);
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  return text.functor("Update", program, code, whole, {scatter}, [&](Printer& printer) {
    text.out().block("CUPOLA_DEVICE void operator()(Index row) const", [&] {
      for (int i : code) printer.declare(i), printer.assign(i);
      printer.store(0);
    });
  });
}

}  // namespace

bool try_tally(Value scatter, const Problem& problem, Emitter& emitter) {
  constexpr int64_t kMostPlaces = 8192, kLeastEach = 16;
  constexpr int kThreads = 1024, kLeastTurns = 4;
  const Graph& graph = problem.region.graph;
  const Node& node = graph[scatter];
  const Expr places = node.type.elements(), updates = graph[node.operands.back()].type.elements();
  const bool suits = node.type.dtype == DType::i32 && node.text("combine") == "add" &&
                     places.is_constant() && Range{1, kMostPlaces}.contains(places.value()) &&
                     updates.evaluate(problem.usual) >= kLeastEach * places.value();
  if (!suits) return false;

  Instantiation text(emitter);
  text.include("generic/scatter.cuh");
  text.config(DType::i32, {{"kPlaces", places.value()}, {"kThreads", kThreads}}, {});
  const std::string update = print_update(text, scatter, graph), count = text.size(updates);
  Writer& out = text.out();
  std::move(text).launch(
      min(ceil_div(updates, kThreads * kLeastTurns), 2 * problem.target.multiprocessors),
      {.threads = kThreads, .shared_bytes = 0},
      [&] { out.line("tally<Config>({}, {});", update, count); });
  return true;
}

bool try_in_lines(Value scatter, const Problem& problem, Emitter& emitter) {
  constexpr int64_t kUsualBytes = 16 << 10, kSparsest = 64;
  const Graph& graph = problem.region.graph;
  const Node &node = graph[scatter], &base = graph[node.operands[0]];
  if (base.op != Op::literal || base.is_blank()) return false;
  const DType dtype = node.type.dtype;
  const int kept = SharedAxes(node, emitter).kept;
  const auto in_line = [&](Value value) {
    return element_count(std::span(graph[value].type.shape).subspan(kept));
  };
  const Expr lines = element_count(std::span(node.type.shape).first(kept));
  const Expr places = in_line(scatter), updates = in_line(node.operands.back());
  const int64_t most_places = half_of_shared(problem.target) / size_of(dtype) - chunk_of(dtype);
  if (!places.is_constant() || !Range{1, most_places}.contains(places.value())) return false;
  const int64_t together = std::max<int64_t>(kUsualBytes / (places.value() * size_of(dtype)), 1);
  const Expr blocks = ceil_div(lines, together);
  // More updates would queue for their elements, and fewer cost too little to matter.
  const Range worthwhile{places.value() / kSparsest, 2 * places.value()};
  if (blocks.evaluate(problem.usual) < problem.target.multiprocessors ||
      !worthwhile.contains(updates.evaluate(problem.usual))) {
    return false;
  }

  const SharedLayout shared{{{"elements", SharedType::of(dtype),
                              static_cast<int>(together * places.value() + chunk_of(dtype))}}};
  const int threads = blocks_fitting(shared.bytes(), problem.target) >= 4 ? 512 : 1024;
  Instantiation text(emitter);
  text.include("generic/scatter.cuh");
  text.config(dtype, {{"kPlaces", places.value()}, {"kLines", together}, {"kThreads", threads}},
              shared);
  const Value whole = emitter.builder().reshape(node.operands[0], {1, lines, places});
  const std::vector arguments{
      print_factor(text, "Base", lower_factor(emitter, whole, 1), {.may_copy = false}),
      print_update(text, scatter, graph), text.size(lines), text.size(updates)};
  Writer& out = text.out();
  std::move(text).launch(blocks, {threads, shared.bytes()}, [&] {
    out.line("scatter_in_lines<Config>({});", fmt::join(arguments, ", "));
  });
  return true;
}

}  // namespace cupola::cuda
