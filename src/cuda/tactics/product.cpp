// Matmul and convolution as one kernel, which instantiates kernels/product.cuh. Whatever scalar
// work and views come before and after the product are printed into it.

#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "cuda/backend.h"
#include "cuda/jit/functor.h"
#include "cuda/tactics/product_factors.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// Weights that at most this many blocks read should not push activations out of the cache.
constexpr int64_t kFewReaders = 32;

std::optional<Value> find_product(const Problem& problem) {
  const Values anchors = problem.region.anchors();
  if (anchors.size() != 1 || problem.target.capability() < 80) return std::nullopt;
  const Node& node = problem.region.graph[anchors[0]];
  if (node.op != Op::matmul && node.op != Op::convolution) return std::nullopt;
  const bool tf32 = node.type.dtype == DType::f32 && node.integer("tf32") != 0;
  // Depthwise layers have no sum worth a tensor core.
  const bool is_thin = node.op == Op::convolution && node.integer("groups") > 1 &&
                       is_less(node.type.shape.back(), 4 * node.integer("groups"));
  return (is_half(node.type.dtype) || tf32) && !is_thin ? std::optional(anchors[0]) : std::nullopt;
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = find_product(problem);
  if (!anchor) return {};
  std::vector<Proposal> proposals;
  for (bool repack : {false, true}) {
    Emitter rehearsal(backend(), problem);
    const ProductParts parts = restate(problem.region, *anchor, repack, rehearsal);
    const ProductWork work{problem.region.graph[*anchor].type.dtype,
                           parts.sizes,
                           is_in_memory(parts.left),
                           is_in_memory(parts.right),
                           parts.right_is_weight,
                           repack};
    std::ranges::move(propose_tilings(work, problem), std::back_inserter(proposals));
    if (work.left_in_memory && work.right_in_memory) break;
  }
  return proposals;
}

std::string print_factor(Instantiation& text, std::string_view name, const ProductPart& factor,
                         bool is_weight, bool read_once) {
  const Program& program = factor.program;
  const int result = program.stores[0].value;
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  Writer& out = text.out();
  return text.functor(name, program, code, factor.subgraph, {}, [&](Printer& printer) {
    const bool in_memory = is_in_memory(factor);
    const Dependence by_lane(program, program.lane);
    const bool along_rows = std::ranges::none_of(program.code, [&](const Instruction& x) {
      return x.kind == Kind::load && by_lane.stride(x.position) == Expr(1);
    });
    out.line(
        "static constexpr bool kInMemory = {}, kAlongRows = {}, kIsWeight = {}, kReadOnce = {};",
        in_memory, along_rows, is_weight, read_once);
    constexpr std::string_view kAt = "Index batch, Index row, Index chunk";
    if (in_memory) {
      out.block(fmt::format("CUPOLA_DEVICE product::Located locate({}) const", kAt),
                [&] { out.line("return {{{}}};", printer.locate_run(result)); });
      return;
    }
    out.block(fmt::format("CUPOLA_DEVICE void compute({}, f32* values) const", kAt), [&] {
      for (int i : code) printer.declare(i), printer.assign(i);
      printer.for_lanes(true, [&] { out.line("values[lane] = {};", printer.value(result)); });
    });
  });
}

std::string print_epilogue(Instantiation& text, const ProductPart& epilogue,
                           const Values& outputs) {
  const Program& program = epilogue.program;
  const auto sums = static_cast<int>(
      std::ranges::find(program.code, Kind::reduce, &Instruction::kind) - program.code.begin());
  std::vector<int> roots;
  for (const Store& store : program.stores) roots.push_back(store.value);
  const std::vector<int> code = closure(program, roots, [&](int i) { return i == sums; });
  const std::vector<int> stages = stages_of(program);

  Writer& out = text.out();
  return text.functor("Epilogue", program, code, epilogue.subgraph, outputs, [&](Printer& printer) {
    const auto assign_stage = [&](int stage) {
      for (int i : code) {
        if (stages[i] == stage) printer.assign(i);
      }
    };
    out.line("static constexpr int kWidth = {};", extent(program.lane));
    printer.declare(sums);
    for (int i : code) printer.declare(i);
    constexpr std::string_view kAt = "Index batch, Index row, Index run";
    out.block(fmt::format("CUPOLA_DEVICE void load({})", kAt), [&] { assign_stage(0); });
    out.block(fmt::format("CUPOLA_DEVICE void finish({}, const f32* sums)", kAt), [&] {
      printer.for_lanes(true, [&] { out.line("{} = sums[lane];", printer.value(sums)); });
      assign_stage(1);
      for (int i = 0; i < std::ssize(outputs); ++i) printer.store(i);
    });
  });
}

void print_wgmma(Writer& out, DType dtype, int columns) {
  std::vector<std::string> registers, sums;
  for (int i = 0; i < columns / 2; ++i) {
    registers.push_back(fmt::format("%{}", i));
    sums.push_back(fmt::format("\"+f\"(c[{}].at[{}][{}])", i / 4, i / 2 % 2, i % 2));
  }
  out.block("static CUPOLA_DEVICE void wgmma(Accumulator* c, u64 a, u64 b)", [&] {
    out.line(
        R"(asm volatile("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} {{{2}}}, %{3}, %{4}, 1, 1, 1, 0, 0;")",
        columns, dtype, fmt::join(registers, ", "), columns / 2, columns / 2 + 1);
    out.line(R"(             : {} : "l"(a), "l"(b));)", fmt::join(sums, ", "));
  });
}

void print_config(Writer& out, const ProductTiling& t, DType dtype, Expr chunks) {
  out.block(
      "struct Config",
      [&] {
        out.line("using Element = {};", dtype);
        out.line("using Index = ::Index;");
        out.line("static constexpr int kRows = {}, kColumns = {}, kSplit = {};", t.rows, t.columns,
                 t.split);
        out.line("static constexpr int kRowCrews = {}, kColumnCrews = {}, kDepthCrews = {};",
                 t.row_crews, t.column_crews, t.depth_crews);
        out.line("static constexpr int kStages = {}, kAhead = {}, kBurst = {};", t.stages, t.ahead,
                 t.burst);
        out.line("static constexpr int kThreads = {}, kSharedBytes = {};", t.threads(),
                 t.shared_bytes());
        out.line("static constexpr bool kWarpgroups = {}, kWholeSteps = {};", t.warpgroups,
                 is_multiple(chunks, int64_t{8} * t.split));
        if (t.warpgroups) print_wgmma(out, dtype, t.columns / t.column_crews);
      },
      ";\n");
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto tiling = config.get<ProductTiling>();
  const Region& region = problem.region;
  const Value anchor = region.anchors()[0];
  const DType dtype = region.graph[anchor].type.dtype;
  const ProductParts parts = restate(region, anchor, tiling.repack, emitter);
  const auto [batches, rows, columns, depth] = parts.sizes;
  const Expr chunks = depth * size_of(dtype) / kAlignment, row_tiles = ceil_div(rows, tiling.rows);

  Instantiation text(emitter);
  Writer& out = text.out();
  print_config(out, tiling, dtype, chunks);
  const bool read_once = parts.right_is_weight && row_tiles.evaluate(problem.usual) <= kFewReaders;
  const std::string left = print_factor(text, "Left", parts.left, false, false);
  const std::string right =
      print_factor(text, "Right", parts.right, parts.right_is_weight, read_once);
  const std::string epilogue = print_epilogue(text, parts.epilogue, region.graph.outputs);
  const std::vector sizes{text.size(rows), text.size(columns), text.size(chunks)};
  out.block(
      fmt::format("extern \"C\" __global__ void __launch_bounds__({}, {}) kernel({})",
                  tiling.threads(), tiling.resident_blocks(problem.target), text.parameters()),
      [&] {
        out.line("using Math = product::{}Math<Config>;", tiling.warpgroups ? "Warpgroup" : "Warp");
        out.line("product::Block<Config, Math, Left, Right, Epilogue> block({{{}}});",
                 fmt::join(sizes, ", "));
        out.line("block.run({}, {}, {});", left, right, epilogue);
      });

  Kernel kernel = text.kernel();
  kernel.source = fmt::format("#include \"product.cuh\"\n\nusing Index = {};\n\n{}",
                              text.index_type(), out.text());
  kernel.grid = {batches * row_tiles * ceil_div(columns, tiling.columns) * tiling.split, 1, 1};
  kernel.threads = tiling.threads();
  kernel.shared_bytes = tiling.shared_bytes();
  kernel.cluster = tiling.split;
  emitter.add(to_step(std::move(kernel), emitter.sources()));
}

}  // namespace

const Tactic kProduct{"product", propose, build};

}  // namespace cupola::cuda
