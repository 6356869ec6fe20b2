// A search in sorted rows, as the kernel of sort/search.cuh.

#include <algorithm>
#include <bit>

#include "cuda/jit/functor.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// A heap of that many levels takes up to 40 KiB of shared memory.
constexpr int kMostLevels = 10;
/// What the L1 cache holds of a row, beside the most shared memory that a kernel can have.
constexpr int64_t kBytesInSmallCache = 16 << 10;

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::search);
  if (!anchor) return {};
  const Node& node = problem.region.graph[*anchor];
  const Type& rows = problem.region.graph[node.operands[0]].type;
  const int64_t count = node.type.elements().evaluate(problem.usual);
  const int64_t busy = int64_t{problem.target.multiprocessors} * 1024;

  const auto length = static_cast<uint64_t>(rows.shape.back().evaluate(problem.usual));
  const bool prefers_cache = count >= busy && length * size_of(rows.dtype) > kBytesInSmallCache;

  std::vector<Proposal> proposals;
  const auto add = [&](int threads, int items, int levels) {
    const double estimate = (kLaunchMicroseconds + 2 * roofline(problem)) *
                            (1 + 0.05 * static_cast<double>(proposals.size()));
    const Json config{{"threads", threads},
                      {"items", items},
                      {"levels", levels},
                      {"prefers_cache", prefers_cache}};
    proposals.push_back({config, estimate});
  };
  // Each block fills a heap of its own, which takes several values a thread to pay for.
  if (rows.rank() == 1 && count >= busy) {
    const int levels = std::min<int>(std::bit_width(length), kMostLevels);
    add(512, 4, levels), add(1024, 2, levels), add(256, 8, levels);
  }
  if (count >= 2 * busy) add(256, 4, 0), add(256, 2, 0);
  add(128, 1, 0);
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const Type& rows = b.type(node.operands[0]);
  const int threads = config["threads"], items = config["items"], levels = config["levels"];
  const Expr count = node.type.elements();
  Expr blocks = ceil_div(count, threads * items);
  if (levels > 0) blocks = min(blocks, problem.target.multiprocessors * 2048 / threads);

  Instantiation text(emitter);
  text.include("sort/search.cuh");
  text.config(rows.dtype,
              {Constant::type("Result", format_as(node.type.dtype)),
               {"kRight", node.integer("right") != 0},
               {"kOneRow", rows.rank() == 1},
               {"kThreads", threads},
               {"kItems", items},
               {"kLevels", levels}},
              {});
  const std::vector<std::string> arguments{
      text.pointer("const Config::Element", emitter.dense(node.operands[0])),
      text.pointer("const Config::Element", emitter.dense(node.operands[1])),
      text.pointer("Config::Result", emitter.result(anchor)),
      text.size(rows.shape.back()),
      text.size(count),
      text.size(rows.rank() == 1 ? count : node.type.shape.back())};
  Writer& out = text.out();
  std::move(text).launch(
      blocks, {.threads = threads, .shared_bytes = 0, .prefers_cache = config["prefers_cache"]},
      [&] { out.line("search<Config, Index>({});", fmt::join(arguments, ", ")); });
}

}  // namespace

const Tactic kSearch{"search", propose, build};

}  // namespace cupola::cuda
