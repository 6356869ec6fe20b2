// A recurrence as a loop on the host: cuBLASLt's product, and the kernel of recurrent/stepwise.cuh.
// It suits steps that are large products.

#include <algorithm>

#include "cuda/driver/library_loop.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/recurrent/layer.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128, kAlgorithms = 3;
/// What the two launches of a step take, however little they do.
constexpr double kStepMicroseconds = 4;

constexpr std::string_view kSource = R"(#include "recurrent/stepwise.cuh"

struct Config {{
  using Element = {0};
  {1};
}};

extern "C" __global__ void __launch_bounds__({2})
kernel({0}* hidden, const {0}* weights, const {0}* recalled, Wide<{0}>* kept, const {0}* given,
       const {0}* bias, const {0}* initial, {0}* result, i64 step, i64 steps, i64 batch,
       i64 time_stride, i64 row_stride, i64 direction_stride) {{
  recurrent::run_step<Config>({{given, weights, bias, initial, result, steps, batch, time_stride,
                               row_stride, direction_stride}},
                              hidden, recalled, kept, step);
}}
)";

CublasLtCall product_of(const RecurrentLayer& layer) {
  const int64_t pitch = layer.pitch, columns = layer.gates * pitch;
  return {.dtype = layer.dtype,
          .tf32 = layer.tf32,
          .batch = layer.directions,
          .m = layer.batch,
          .n = columns,
          .k = pitch,
          .a = {.leading = pitch, .batch_stride = layer.batch * pitch},
          .b = {.leading = pitch, .batch_stride = columns * pitch},
          .choice = {.workspace = 0}};
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<RecurrentLayer> layer = RecurrentLayer::of(problem);
  const Target& target = problem.target;
  if (!layer || !target.limits.empty() || !is_library_dtype(layer->dtype, target)) return {};
  const CublasLtCall call = product_of(*layer);
  const auto at_usual = [&](Expr size) {
    return static_cast<double>(size.evaluate(problem.usual));
  };
  const double weight_bytes = at_usual(call.batch * call.n * call.k * size_of(call.dtype));
  const double reading =
      weight_bytes / (hardware_of(target).rates.bytes_a_microsecond * target.multiprocessors);
  const double microseconds =
      roofline(problem) + at_usual(layer->steps) * (kStepMicroseconds + reading / 2);

  std::vector<Proposal> proposals{{call.choice, microseconds}};
  if (auto* gpu = static_cast<Gpu*>(problem.device)) {
    const std::vector<LibraryChoice> choices = suggest(*gpu, call, problem.usual, kAlgorithms);
    for (size_t i = 1; i < choices.size(); ++i) proposals.push_back({choices[i], microseconds});
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const RecurrentLayer layer = RecurrentLayer::of(problem).value();
  const RecurrentOperands o(layer, emitter, Emitter::User::library);
  const int run = layer.dtype == DType::f64 ? 2 : 4;
  std::vector<std::string> constants{Constant("kRun", run).text};
  for (const Constant& constant : layer.constants()) constants.push_back(constant.text);

  const Expr units = layer.batch * layer.directions * layer.pitch;
  const Expr bytes = units * size_of(layer.dtype);
  Step step =
      to_step({.source = fmt::format(kSource, layer.dtype, fmt::join(constants, ";\n  "), kThreads),
               .operands = {emitter.scratch(bytes), o.weights, emitter.scratch(bytes * layer.gates),
                            emitter.scratch(units * size_of(compute_type(layer.dtype))), o.given,
                            o.bias, o.initial, o.result},
               .sizes = o.sizes,
               .grid = {ceil_div(units, int64_t{run} * kThreads), 1, 1},
               .threads = kThreads},
              emitter.sources());
  LibraryLoop loop{layer.steps, product_of(layer), step.parameters};
  loop.product.choice = config;
  step.kind = LibraryLoop::kKind;
  step.parameters = loop;
  emitter.add(std::move(step));
}

}  // namespace

const Tactic kStepwise{"stepwise", propose, build};

}  // namespace cupola::cuda
