// The small work of a language model's step as one kernel: its positions, mask and rotary table, or
// the norms of its heads with their rotation and the writes to its cache, or its counters. Each
// output has blocks of its own, which compute it from the run's inputs alone, so none waits for
// another.

#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "cuda/backend.h"
#include "cuda/jit/functor.h"
#include "cuda/jit/generators.h"
#include "cuda/jit/held_row.h"
#include "cuda/tactics/common/cache_writes.h"
#include "cuda/tactics/tactics.h"
#include "fuse/group.h"
#include "plan/scatter.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128, kMostNodes = 160;
constexpr size_t kMostOutputs = 8;
/// A thread takes one element, which suits only so many: at the usual sizes, and at any.
constexpr int64_t kUsualElements = 1 << 16, kMostElements = 1 << 23;
constexpr int64_t kLongestRow = 512;

/// As the angles of a rotary embedding are.
bool is_outer_product(const Graph& graph, const Node& node) {
  if (node.op != Op::matmul) return false;
  const Type& left = graph[node.operands[0]].type;
  return left.shape.back() == 1 && left.dtype == node.type.dtype;
}

bool is_small(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  if (graph.size() > kMostNodes || graph.outputs.size() > kMostOutputs) return false;
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (category(node.op) == Category::leaf || category(node.op) == Category::view) continue;
    const bool reads_more = node.op == Op::scatter || node.op == Op::reduce;
    const Type& work = reads_more ? graph[node.operands.back()].type : node.type;
    const Range elements = work.elements().range();
    if (elements.min == 0 || elements.max > kMostElements ||
        work.elements().evaluate(problem.usual) > kUsualElements) {
      return false;
    }
    if (node.op == Op::reduce &&
        (node.ints("axes") != Ints{work.rank() - 1} || !work.shape.back().is_constant() ||
         work.shape.back().value() > kLongestRow)) {
      return false;
    }
    const bool is_simple = is_cache_write(graph, value) || is_outer_product(graph, node);
    if (node.op == Op::written || (category(node.op) == Category::anchor && !is_simple))
      return false;
  }
  return true;
}

void multiply_outer_products(const Region& region, Emitter& emitter) {
  Builder& b = emitter.builder();
  for (Value anchor : region.anchors()) {
    const Node& node = region.graph[anchor];
    if (node.op != Op::matmul) continue;
    const Value left = b.broadcast(node.operands[0], node.type.shape);
    const Value right = b.broadcast(b.transpose(node.operands[1]), node.type.shape);
    // A sum starts from zero, so it is never -0.
    emitter.replace(anchor,
                    b.add(Op::add, {b.add(Op::mul, {left, right}), b.literal(0, node.type)}));
  }
}

/// An output, with a warp for each row that it reduces, or else a thread for each element.
struct Part {
  Subgraph subgraph;
  Program program;
  int team;
};

/// `output` with its elements, or its updates, in another shape.
Value in_shape(Builder& b, Value output, const Shape& shape) {
  const Node& node = b[output];
  if (node.op != Op::scatter) return b.reshape(output, shape);
  Values operands = node.operands;
  for (Value& operand : std::span(operands).subspan(1)) operand = b.reshape(operand, shape);
  return b.clone(node, operands);
}

std::optional<Part> part_of(Emitter& emitter, Value output) {
  Part part{emitter.remainder({output}), {}, 1};
  std::vector<Shape> swept;
  for (const Node& node : part.subgraph.graph.nodes) {
    if (node.op == Op::reduce) swept.push_back(part.subgraph.graph[node.operands[0]].type.shape);
  }
  if (!swept.empty()) {
    const Node& node = emitter.graph()[output];
    const Type& written =
        emitter.graph()[node.op == Op::scatter ? node.operands.back() : output].type;
    if (std::ranges::count(swept, swept[0]) < std::ssize(swept) ||
        written.elements() != element_count(swept[0])) {
      return std::nullopt;
    }
    part = {emitter.remainder({in_shape(emitter.builder(), output, swept[0])}), {}, 32};
  }
  try {
    part.program = lower(part.subgraph.graph);
  } catch (const InternalError&) {
    return std::nullopt;  // Only the positions can tell that one row needs another's reduction.
  }
  part.program.lane = Expr::index("lane", 1);
  return part;
}

std::vector<Proposal> propose(const Problem& problem) {
  const Values& outputs = problem.region.graph.outputs;
  const auto counts = [&](Value v) { return counter_under(problem.region.graph, v).has_value(); };
  // Runs of mere scalar work are many in any model, and timing them all would lengthen its build.
  const bool is_of_a_step =
      !problem.region.anchors().empty() || std::ranges::all_of(outputs, counts);
  if (!is_of_a_step || !is_small(problem)) return {};
  Emitter scratch(backend(), problem);
  multiply_outer_products(problem.region, scratch);
  const auto has_part = [&](Value output) { return part_of(scratch, output).has_value(); };
  if (!std::ranges::all_of(outputs, has_part)) return {};
  return {
      {Json::object(), (0.75 + 0.05 * static_cast<double>(outputs.size())) * kLaunchMicroseconds}};
}

std::string print_part(Instantiation& text, std::string_view name, const Part& part, Value output) {
  const Program& program = part.program;
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  std::vector<int> weights = code;
  std::erase_if(weights, [&](int i) {
    return !is_plain_load(program, i) ||
           !text.emitter().is_weight(part.subgraph.leaves[program.code[i].buffer]);
  });
  Writer& out = text.out();
  return text.functor(name, program, code, part.subgraph, {output}, [&](Printer& printer) {
    out.line("using Threads = Teams<{}, {}, 1>;", kThreads, part.team);
    out.block("CUPOLA_DEVICE void run(Index block) const", [&] {
      HeldRow row(program, printer, out, part.team);
      out.line("const Index rows = {};", printer.inline_index(extent(program.row)));
      out.line("const Index slot = block * {} + Threads::slot();", kThreads / part.team);
      out.line("const Index row = slot < rows ? slot : rows - 1;");
      row.declare(weights);
      row.load(weights);
      out.line("wait_for_previous_kernel();");
      row.compute([&] { out.block("if (slot < rows)", [&] { printer.store(0); }); });
    });
  });
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Graph& graph = problem.region.graph;
  multiply_outer_products(problem.region, emitter);
  // A part must not read what another stores, so all are found before any output has a place.
  std::vector<Part> parts;
  for (Value output : graph.outputs) parts.push_back(part_of(emitter, output).value());
  for (Value output : graph.outputs) {
    if (graph[output].op == Op::scatter) copy_base(output, backend(), problem, emitter);
  }

  Instantiation text(emitter);
  for (std::string_view header : {"core/pdl.cuh", "core/scalar.cuh", "generic/reduce.cuh"}) {
    text.include(header);
  }
  Expr blocks = 0;
  std::vector<std::string> calls;
  for (const Part& part : parts) {
    const std::string functor =
        print_part(text, fmt::format("Part{}", calls.size()), part, graph.outputs[calls.size()]);
    const std::string first = text.size(blocks);
    blocks = blocks + ceil_div(extent(part.program.row), kThreads / part.team);
    calls.push_back(fmt::format("if ({0} < {1}) return {2}.run({0} - {3});", kOwnTile,
                                text.size(blocks), functor, first));
  }
  Writer& out = text.out();
  std::move(text).launch(blocks, {kThreads, 0}, [&] {
    out.line("let_next_kernel_start();");
    for (const std::string& call : calls) out.line("{}", call);
  });
}

}  // namespace

const Tactic kSideBySide{"side_by_side", propose, build, 2, 1, is_small};

}  // namespace cupola::cuda
