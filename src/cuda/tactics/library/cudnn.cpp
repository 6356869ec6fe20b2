// Convolutions by cuDNN's precompiled engines. A form has:
//   fusion      how much of the epilogue the call may do
//   input_unit  what the input's channels are padded to a multiple of
//   output_unit the same for the output's

#include "cuda/hardware.h"
#include "cuda/tactics/common/narrow_groups.h"
#include "cuda/tactics/library/epilogue.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kAlgorithmsAForm = 12;
constexpr auto kLibrary = Emitter::User::library;

/// Tensor cores take channels in runs of 16 bytes, and the engines for first layers take four.
constexpr int64_t kFirstLayerChannels = 4;
int64_t channel_unit(DType dtype) { return kAlignment / size_of(dtype); }

bool is_aligned(const Json& parameters, const Bindings& sizes) {
  const auto call = parameters.get<CudnnCall>();
  const int64_t inputs = call.x.back().evaluate(sizes), unit = channel_unit(call.dtype);
  return (inputs % unit == 0 || inputs == kFirstLayerChannels) &&
         call.result.back().evaluate(sizes) % unit == 0;
}

std::vector<LibraryChoice> suggest_engines(Gpu& gpu, const Json& call, const Bindings& sizes) {
  return suggest(gpu, call.get<CudnnCall>(), sizes, kAlgorithmsAForm);
}

/// Few engines clamp, so one that is untried may be left with only the slowest. The fused engines
/// do their sums in float32.
Fusion richest_fusion(const Problem& problem, DType dtype) {
  if (dtype == DType::f64) return Fusion::none;
  return can_ask_library(problem) ? Fusion::clamp : Fusion::relu;
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::convolution);
  if (!anchor) return {};
  const Graph& graph = problem.region.graph;
  const Node& node = graph[*anchor];
  const DType dtype = graph[node.operands[0]].type.dtype;
  const Type& filter = graph[node.operands[1]].type;
  if (!is_library_dtype(dtype, problem.target) || node.sizes("strides").size() > 3) return {};
  if (filter.elements().range().min == 0) return {};  // cuDNN takes no empty sum.

  Ints input_units{1}, output_units{1};
  if (node.integer("groups") == 1 && dtype != DType::f64) {
    const Expr inputs = filter.shape.back();
    if (is_less(inputs, kFirstLayerChannels)) input_units.push_back(kFirstLayerChannels);
    if (!is_multiple(inputs, channel_unit(dtype))) input_units.push_back(channel_unit(dtype));
    if (!is_multiple(filter.shape[0], channel_unit(dtype)))
      output_units.push_back(channel_unit(dtype));
  }
  std::vector<Json> forms;
  for (Fusion fusion : {richest_fusion(problem, dtype), Fusion::none}) {
    for (int64_t input_unit : input_units) {
      for (int64_t output_unit : output_units) {
        forms.push_back(
            {{"fusion", fusion}, {"input_unit", input_unit}, {"output_unit", output_unit}});
      }
    }
  }
  std::vector<Proposal> proposals =
      propose_forms(problem, kCudnn, {CudnnCall::kKind, suggest_engines, is_aligned}, forms);
  if (!has_narrow_groups(graph, node)) return proposals;

  // Those estimates count on tensor cores, and would make every other tactic look hopeless.
  constexpr double kShareOfPeak = 0.3;  // Of plain multiply-adds, at best.
  const Rates& rates = hardware_of(problem.target).rates;
  const auto flops = static_cast<double>(flop_count(graph, node).evaluate(problem.usual));
  const double rate = kShareOfPeak * rates.f32 * rates.megahertz * problem.target.multiprocessors;
  for (Proposal& proposal : proposals) proposal.microseconds += flops / rate;
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Builder& builder = emitter.builder();
  const Value anchor = problem.region.anchor(Op::convolution).value();
  const Node& node = builder[anchor];
  const Expr input_unit = config.at("input_unit").get<int64_t>();
  const Expr outputs = round_up(node.type.shape.back(), config.at("output_unit").get<int64_t>());

  Value x = node.operands[0], filter = node.operands[1];
  Shape filter_shape = builder.shape(filter), result_shape = node.type.shape;
  filter_shape.front() = result_shape.back() = outputs;
  filter_shape.back() = round_up(filter_shape.back(), input_unit);
  filter = builder.pad(filter, filter_shape);
  x = widen(builder, x, round_up(builder.shape(x).back(), input_unit));

  LibraryEpilogue epilogue = match_epilogue(problem.region, anchor, config.at("fusion"));
  if (epilogue.end != anchor && !epilogue.bias) {
    // The fused engines all add a bias.
    epilogue.bias = {builder.literal(0, {node.type.dtype, {node.type.shape.back()}}), 0, {}};
  }

  std::vector operands{emitter.dense(x, kLibrary), emitter.dense(filter, kLibrary)};
  std::ranges::copy(epilogue_operands(epilogue, outputs, emitter), std::back_inserter(operands));
  const CudnnCall call{.dtype = node.type.dtype,
                       .tf32 = node.type.dtype == DType::f32 && node.integer("tf32") != 0,
                       .x = builder.shape(x),
                       .filter = filter_shape,
                       .result = result_shape,
                       .padding = node.sizes("padding"),
                       .strides = node.sizes("strides"),
                       .dilations = node.sizes("dilations"),
                       .bias = epilogue.bias.has_value(),
                       .residual = epilogue.residual.has_value(),
                       .relu = epilogue.relu,
                       .ceiling = epilogue.ceiling};
  add_call(call, std::move(operands), config, emitter);
}

}  // namespace

const Tactic kCudnn{"cudnn", propose, build};

}  // namespace cupola::cuda
