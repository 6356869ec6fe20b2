// A scatter as a generated kernel with a thread for each update or run of them. One that must keep
// its order sorts the updates by where they go instead, and a histogram counts on the chip.

#include "plan/scatter.h"

#include <algorithm>
#include <numeric>

#include "cuda/backend.h"
#include "cuda/jit/parts.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/sort/sort.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128;

/// How many of the first and of the last axes a scatter's updates share with its result: an update
/// keeps its coordinates along those, and they have no say in where else it goes.
struct SharedAxes {
  int first = 0, last = 0;

  SharedAxes(const Node& scatter, const Emitter& emitter) {
    const Shape &from = emitter.graph()[scatter.operands.back()].type.shape,
                &to = scatter.type.shape;
    const auto most = static_cast<int>(std::min(from.size(), to.size())) - 1;
    if (most <= 0) return;
    Shape at;
    for (Expr size : from) at.push_back(Expr::index(fmt::format("at{}", at.size()), size));
    const Values indices(scatter.operands.begin() + 1, scatter.operands.end() - 1);
    const Program program = lower_part(emitter, indices, {}, flatten(at, from), at[0]).program;
    const auto is_shared = [&](size_t from_axis, size_t to_axis) {
      const Dependence by_axis(program, at[from_axis]);
      const Instruction& own = program.code[program.stores[to_axis].value];
      return from[from_axis] == to[to_axis] && own.kind == Instruction::Kind::index &&
             own.position == at[from_axis] &&
             std::ranges::count_if(program.stores, by_axis, &Store::value) == 1;
    };
    while (first < most && is_shared(first, first)) ++first;
    while (first + last < most && is_shared(from.size() - 1 - last, to.size() - 1 - last)) ++last;
  }

  /// As [outer, between, inner].
  [[nodiscard]] Shape group(std::span<const Expr> shape) const {
    return {element_count(shape.first(first)),
            element_count(shape.subspan(first, shape.size() - first - last)),
            element_count(shape.last(last))};
  }
};

/// A list of where the updates go along the axes that are not shared; -1 if out of range.
Value positions_of(const Node& scatter, const SharedAxes& shared, Builder& b) {
  const auto without_shared = [&](Value index) {
    const int rank = b.type(index).rank();
    for (int axis = 0; axis < rank; ++axis) {
      if (axis >= shared.first && axis < rank - shared.last) continue;
      index = b.slice(index, axis, 0, min(b.shape(index)[axis], 1));
    }
    return index;
  };
  const Type type = b.type(without_shared(scatter.operands[1]));
  const Value zero = b.literal(0, type);
  Value position = zero, is_inside = b.literal(1, {DType::boolean, type.shape});
  for (int axis = shared.first; axis < scatter.type.rank() - shared.last; ++axis) {
    const Value index = without_shared(scatter.operands[axis + 1]);
    const Value size = b.add(Op::size, {}, {{"of", Shape{scatter.type.shape[axis]}}}, type);
    position = b.add(Op::add, {b.add(Op::mul, {position, size}), index});
    for (Value test : {b.add(Op::le, {zero, index}), b.add(Op::lt, {index, size})}) {
      is_inside = b.add(Op::bit_and, {is_inside, test});
    }
  }
  return b.reshape(b.add(Op::where, {is_inside, position, b.literal(-1, type)}), {type.elements()});
}

void apply_in_order(Value scatter, const Problem& problem, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[scatter];
  const SharedAxes shared(node, emitter);
  const Shape from = shared.group(b.shape(node.operands.back())),
              to = shared.group(node.type.shape);
  const Value positions = positions_of(node, shared, b);
  const Operand places = emitter.dense(positions);
  // Narrower keys take a radix sort half as many passes.
  const Value keys = b.cast(positions, to[1].range().max <= INT32_MAX ? DType::i32 : DType::i64);
  const Operand order =
      emit_sort(b.add(Op::sort, {keys}, {{"descending", int64_t{0}}}), problem, emitter);
  int64_t width = chunk_of(node.type.dtype);
  while (!is_multiple(from[2], width)) width /= 2;
  const Expr threads = element_count(from) / width;

  Instantiation text(emitter);
  text.include("generic/scatter.cuh");
  text.config(node.type.dtype, {{"kWidth", width}}, {});
  text.admit(threads);
  const std::string& combine = node.text("combine");
  const std::vector<std::string> arguments{
      text.pointer("const i64", places),
      text.pointer("const i64", order),
      text.pointer("const Config::Element", emitter.dense(node.operands.back())),
      text.pointer("Config::Element", emitter.result(scatter)),
      text.pointer("i32", {Operand::Space::fault}),
      text.size(from[0]),
      text.size(from[1]),
      text.size(to[1]),
      text.size(from[2] / width),
      fmt::format("[](auto element, auto update) {{ return {}; }}",
                  combine == "copy" ? "update" : fmt::format("op::{}(element, update)", combine))};
  Writer& out = text.out();
  std::move(text).launch(ceil_div(threads, kThreads), {.threads = kThreads, .shared_bytes = 0},
                         [&] {
                           out.line("scatter_in_order<Config, Config::Element, Index>({});",
                                    fmt::join(arguments, ", "));
                         });
}

bool is_tally(const Node& scatter, const Problem& problem) {
  constexpr int64_t kMostPlaces = 8192, kLeastEach = 16;
  const Expr places = scatter.type.elements();
  const Expr updates = problem.region.graph[scatter.operands.back()].type.elements();
  return scatter.type.dtype == DType::i32 && scatter.text("combine") == "add" &&
         places.is_constant() && Range{1, kMostPlaces}.contains(places.value()) &&
         updates.evaluate(problem.usual) >= kLeastEach * places.value();
}

void tally(Value scatter, const Problem& problem, Emitter& emitter) {
  constexpr int kTallyThreads = 1024, kLeastTurns = 4;
  const Graph& graph = problem.region.graph;
  const Subgraph whole =
      extract(graph, {scatter}, [&](Value v) { return graph[v].op == Op::input; });
  const Program program = with_lanes(lower(whole.graph), &Program::row, 1);
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);

  Instantiation text(emitter);
  Writer& out = text.out();
  text.include("generic/scatter.cuh");
  text.config(DType::i32,
              {{"kPlaces", graph[scatter].type.elements().value()}, {"kThreads", kTallyThreads}},
              {});
  const std::string update =
      text.functor("Update", program, code, whole, {scatter}, [&](Printer& printer) {
        out.block("CUPOLA_DEVICE void operator()(Index row) const", [&] {
          for (int i : code) printer.declare(i), printer.assign(i);
          printer.store(0);
        });
      });
  const Expr count = extent(program.row);
  const std::string given = text.size(count);
  std::move(text).launch(
      min(ceil_div(count, kTallyThreads * kLeastTurns), 2 * problem.target.multiprocessors),
      {.threads = kTallyThreads, .shared_bytes = 0},
      [&] { out.line("tally<Config>({}, {});", update, given); });
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::scatter)) return {};
  return {{Json::object(), 2 * kLaunchMicroseconds + roofline(problem)}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value scatter = problem.region.anchors()[0];
  copy_base(scatter, backend(), problem, emitter);
  if (emitter.graph()[scatter].integer("ordered") != 0) {
    apply_in_order(scatter, problem, emitter);
  } else if (is_tally(problem.region.graph[scatter], problem)) {
    tally(scatter, problem, emitter);
  } else {
    apply_updates(backend(), problem, emitter);
  }
}

}  // namespace

const Tactic kScatter{"scatter", propose, build};

}  // namespace cupola::cuda
