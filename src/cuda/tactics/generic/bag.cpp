// Embedding bags as the kernel of generic/bag.cuh, in one launch for all of a node's tables.

#include <algorithm>
#include <bit>

#include "cuda/jit/functor.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/tactics.h"
#include "ir/bags.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128;

/// How the threads share out the work.
struct Shares {
  int run;      ///< The columns that a thread takes.
  int parts;    ///< The threads that share those of one bag.
  int at_once;  ///< The rows that a thread has in flight.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shares, run, parts, at_once)

/// For rows that are taken `most` at once, by enough threads to give a multiprocessor `resident`.
Shares shares_for(const Node& bag, const Problem& problem, int64_t most, int64_t resident) {
  constexpr int64_t kMostParts = 32;
  const Graph& graph = problem.region.graph;
  const std::vector<BagTable> tables = tables_of(bag);
  int64_t run = kAlignment / size_of(bag.type.dtype), ids = 0;
  while (!is_multiple(graph[tables[0].rows].type.shape[1], run)) run /= 2;
  for (const BagTable& table : tables)
    ids += graph[table.ids].type.shape[0].evaluate(problem.usual);
  const int64_t bags = bag.type.shape[0].evaluate(problem.usual) * std::ssize(tables);
  const int64_t length = ids / std::max<int64_t>(bags, 1);
  const int64_t slots = bag.type.elements().evaluate(problem.usual) / run;

  // A maximum keeps its order, which decides what becomes of a NaN.
  const bool may_split = bag.text("mode") != "max";
  const int64_t busy = resident * problem.target.multiprocessors;
  int64_t parts = 1;
  while (may_split && parts < kMostParts && parts * most < length && 2 * parts * slots <= busy) {
    parts *= 2;
  }
  const auto at_once = std::bit_ceil<uint64_t>(std::clamp<int64_t>(length / parts, 2, most));
  return {static_cast<int>(run), static_cast<int>(parts), static_cast<int>(at_once)};
}

/// Computes those of some vectors that lie nowhere in memory, in one step.
void store_together(const Values& vectors, Emitter& emitter, std::map<Value, Value>& stored) {
  Builder& b = emitter.builder();
  Values missing;
  for (Value vector : vectors) {
    if (!emitter.view(vector) && std::ranges::count(missing, vector) == 0)
      missing.push_back(vector);
  }
  if (missing.empty()) return;
  const Value all = b.concat(missing, 0);
  emitter.dense(all);
  Expr start = 0;
  for (Value vector : missing) {
    stored[vector] = b.slice(all, 0, start, b.shape(vector)[0]);
    start = start + b.shape(vector)[0];
  }
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::bag);
  if (!anchor) return {};
  double estimate = 2 * kLaunchMicroseconds + roofline(problem);
  std::vector<Proposal> proposals;
  for (const auto& [most, resident] : {std::pair(8, 1024), {4, 2048}, {16, 512}}) {
    const Json config = shares_for(problem.region.graph[*anchor], problem, most, resident);
    if (std::ranges::count(proposals, config, &Proposal::config) > 0) continue;
    proposals.push_back({config, estimate *= 1.05});
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const std::vector<BagTable> tables = tables_of(node);
  const Shares shares = config;
  const Expr width = b.shape(tables[0].rows)[1], slots = node.type.shape[0] * (width / shares.run);
  const Expr blocks = ceil_div(slots, kThreads / shares.parts);

  Values integers, weights;
  for (const BagTable& table : tables) {
    integers.insert(integers.end(), {table.ids, table.offsets});
    if (table.weights) weights.push_back(*table.weights);
  }
  std::map<Value, Value> stored;
  for (const Values& vectors : {integers, weights}) store_together(vectors, emitter, stored);

  Instantiation text(emitter);
  text.include("generic/bag.cuh");
  text.config(node.type.dtype,
              {Constant::type("Id", format_as(b.dtype(tables[0].ids))),
               {"kMode", "BagMode::" + node.text("mode")},
               {"kHasWeights", !weights.empty()},
               {"kThreads", kThreads},
               {"kRun", shares.run},
               {"kParts", shares.parts},
               {"kAtOnce", shares.at_once}},
              {});
  const auto line = [&](Value vector) {
    const auto view = emitter.view(stored.contains(vector) ? stored[vector] : vector).value();
    const std::string data = text.pointer(fmt::format("const {}", b.dtype(vector)), view.operand);
    return fmt::format("{{{}, {}}}", data, text.size(view.strides[0]));
  };
  std::vector<std::string> operands;
  for (const BagTable& table : tables) {
    const std::vector<std::string> fields{
        text.pointer("const Config::Element", emitter.dense(table.rows)),
        line(table.ids),
        line(table.offsets),
        table.weights ? line(*table.weights) : "{}",
        text.size(b.shape(table.rows)[0]),
        text.size(b.shape(table.ids)[0]),
        text.size(b.shape(table.offsets)[0]),
        text.size(table.skipped)};
    operands.push_back(fmt::format("{}", fmt::join(fields, ", ")));
  }
  const std::string to = text.pointer("Config::Element", emitter.result(anchor));
  const std::string fault = text.pointer("i32", {Operand::Space::fault});
  const std::string each = text.size(max(blocks, 1)), all_slots = text.size(slots);
  const std::string columns = text.size(width), pitch = text.size(node.type.shape[1]);

  Writer& out = text.out();
  std::move(text).launch(blocks * std::ssize(tables), {kThreads, 0}, [&] {
    out.line("const u32 blocks = {}, number = blockIdx.x / blocks;", each);
    out.line("BagTable<Config> table;");
    out.block("switch (number)", [&] {
      for (size_t i = 1; i < operands.size(); ++i) {
        out.line("case {}: table = {{{}}}; break;", i, operands[i]);
      }
      out.line("default: table = {{{}}};", operands[0]);
    });
    out.line("reduce_bags(table, {} + number * {}, {}, blockIdx.x % blocks, {}, {}, {});", to,
             columns, fault, all_slots, columns, pitch);
  });
}

}  // namespace

const Tactic kBag{"bag", propose, build};

}  // namespace cupola::cuda
