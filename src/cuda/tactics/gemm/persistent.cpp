// The form of a large product by weights, for Hopper: kernels/gemm/persistent.cuh.

#include <algorithm>

#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/gemm/fold_norm.h"
#include "cuda/tactics/gemm/persistent_input.h"
#include "cuda/tactics/gemm/persistent_tiling.h"

namespace cupola::cuda {
namespace {

/// With less work than this in microseconds, or fewer rows, the other forms have better tiles.
constexpr double kLeastMicroseconds = 3;
constexpr int64_t kFewestRows = 512;
/// The most columns of a second layer that a thread has registers for.
constexpr int64_t kWidestRelay = 128;

/// As in kernels/gemm/persistent_store.cuh.
struct Layer {
  Epilogue epilogue;
  PersistentLayer work;
  Value result;
  Value filter;                  ///< As a Planar's.
  std::optional<Value> partner;  ///< Its filter.
};

struct Persistent {
  std::vector<PersistentInput> inputs;
  Layer layer;
  std::optional<Layer> next;
  PersistentWork work;
};

bool keeps_sums_apart(const Graph& graph, const Product& product) {
  return product.addend && is_narrow(graph[graph[product.anchor].operands[0]].type.dtype);
}

int steps_in(const Type& filter, int step_bytes) {
  const auto& [dtype, shape] = filter;
  const Expr steps = shape[1] * shape[2] * ceil_div(shape[3] * size_of(dtype), step_bytes);
  return static_cast<int>(steps.value());
}

/// Sixty-four channels are common, and in bytes would fill only half of a step.
int step_bytes_for(const Graph& graph, const std::vector<PersistentInput>& inputs) {
  const auto is_short = [&](const PersistentInput& input) {
    const auto& [dtype, shape] = graph[input.planar.filter].type;
    return is_narrow(dtype) && is_less(shape[3], kStepBytes / 2 + 1);
  };
  return std::ranges::all_of(inputs, is_short) ? kStepBytes / 2 : kStepBytes;
}

std::optional<Layer> as_layer(Emitter& emitter, const Product& product, Value filter,
                              int step_bytes, bool has_narrow_panels) {
  const Graph& graph = emitter.graph();
  const Value result = product.outputs[0];
  const DType result_dtype = graph[result].type.dtype;
  const int panel = panel_columns(result_dtype, has_narrow_panels);
  std::optional<Epilogue> epilogue =
      Epilogue::staged(emitter, product.outputs, product.anchor, panel,
                       keeps_sums_apart(graph, product) ? product.addend : product.partner);
  if (!epilogue) return std::nullopt;
  const PersistentLayer work{.columns = graph[filter].type.shape[0].value() * product.layers(),
                             .steps = steps_in(graph[filter].type, step_bytes),
                             .panel_columns = panel,
                             .step_bytes = step_bytes,
                             .result_size = static_cast<int>(size_of(result_dtype)),
                             .epilogue_ops = epilogue->instructions(),
                             .vector_bytes = epilogue->packed_bytes(),
                             .has_residual = epilogue->residual().has_value(),
                             .layers = product.layers()};
  if (work.steps == 0 || work.columns == 0) return std::nullopt;
  std::optional<Value> partner;
  if (product.partner) partner = as_planar(emitter, *product.partner).value().filter;
  return Layer{std::move(*epilogue), work, result, filter, partner};
}

/// The filters as one, with each tap's channels padded to whole steps.
Value join_filters(Builder& b, const std::vector<PersistentInput>& inputs, int step_bytes) {
  Values parts;
  for (const PersistentInput& input : inputs) {
    auto [dtype, shape] = b.type(input.planar.filter);
    shape[3] = round_up(shape[3], step_bytes / size_of(dtype));
    parts.push_back(b.reshape(b.pad(input.planar.filter, shape),
                              {shape[0], 1, 1, shape[1] * shape[2] * shape[3]}));
  }
  return b.concat(parts, 3);
}

/// A pointwise layer on the result of `first`, with its depth in the order of that one's sums.
std::optional<Layer> as_relay(Emitter& emitter, const Product& product, const Layer& first) {
  Builder& b = emitter.builder();
  const std::optional<Planar> planar = as_planar(emitter, product.anchor);
  const Expr depth = first.work.columns, panel = first.work.panel_columns;
  const DType dtype = b.dtype(first.result);
  if (!planar || planar->groups != 1 || !planar->is_pointwise() ||
      !(is_half(dtype) || is_int8(dtype)) ||
      look_through_reshapes(b.graph(), planar->image) != first.result ||
      b.shape(planar->filter)[3] != depth || !is_multiple(depth, panel) ||
      is_less(kWidestRelay, planar->result[3])) {
    return std::nullopt;
  }
  const int64_t word = 4 / size_of(dtype);
  const Value digits =
      b.reshape(planar->filter, {planar->result[3], depth / panel, 4, panel / 4 / word, word});
  const Value filter = b.reshape(b.permute(digits, {0, 1, 3, 2, 4}), b.shape(planar->filter));
  std::optional<Layer> layer = as_layer(emitter, product, filter, kStepBytes, false);
  return layer && !layer->work.has_residual ? layer : std::nullopt;
}

std::optional<Persistent> find_layers(const Product& product, Emitter& emitter,
                                      bool has_narrow_panels) {
  std::vector<PersistentInput> inputs;
  for (Value anchor : product.terms()) {
    const std::optional<PersistentInput> input = PersistentInput::of(emitter, anchor);
    if (input && (!product.addend || input->lines.size == 1)) inputs.push_back(*input);
  }
  if (!product.addend && inputs.empty())
    inputs = PersistentInput::of_parts(emitter, product.anchor);
  if (inputs.size() < product.terms().size()) return std::nullopt;
  Expr input_bytes = 0;
  for (const PersistentInput& input : inputs) {
    const auto& [image, filter, down, along, groups, result] = input.planar;
    const Type& type = emitter.graph()[image].type;
    const int read = std::min(down.taps, down.stride) * std::min(along.taps, along.stride);
    input_bytes = input_bytes + input.planar.pixels() * type.shape[3] * size_of(type.dtype) * read;
  }
  const int step_bytes = step_bytes_for(emitter.graph(), inputs);
  const Value filter = product.addend ? join_filters(emitter.builder(), inputs, step_bytes)
                                      : inputs[0].planar.filter;
  std::optional<Layer> layer = as_layer(emitter, product, filter, step_bytes, has_narrow_panels),
                       next;
  if (!layer) return std::nullopt;
  if (keeps_sums_apart(emitter.graph(), product)) {
    const int steps = steps_in(emitter.graph()[inputs[0].planar.filter].type, step_bytes);
    if (steps == 0 || steps == layer->work.steps) return std::nullopt;
    layer->work.first_steps = steps;
  }
  PersistentWork work{inputs[0].lines.size, inputs[0].pixels.size, input_bytes, layer->work,
                      atom_for(emitter.graph(), emitter.graph()[product.anchor])};
  if (!product.addend && inputs[0].has_patches()) work.patches = inputs[0].planar;
  if (product.next) {
    next = as_relay(emitter, *product.next, *layer);
    if (!next) return std::nullopt;
    work.next = next->work;
  }
  return Persistent{std::move(inputs), std::move(*layer), std::move(next), std::move(work)};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  const std::span<const Expr> shape = emitter.graph()[product.anchor].type.shape;
  if (!hardware_of(setting.target()).has.wgmma || !setting.is_alone || product.norm ||
      setting.roofline < kLeastMicroseconds ||
      element_count(shape.first(shape.size() - 1)).evaluate(setting.usual) < kFewestRows) {
    return {};
  }
  const std::optional<Persistent> found = find_layers(product, emitter, false);
  return found ? offer_tilings(found->work, setting) : std::vector<Offer>();
}

/// The rows as images, lines and pixels, and how many rows of the result each is from the next.
struct Grid {
  Shape sizes, strides;
};

/// Defines a Config, with a layer's own constants added, and its Epilogue, in the namespace `name`.
/// A tile has `columns`, and a thread `spare` registers. Returns the layer as an argument.
std::string print_layer(Instantiation& text, std::string_view name, const Layer& layer,
                        const Atom& atom, const Grid& grid, const PersistentTiling& t,
                        std::vector<Constant> constants, const SharedLayout& shared, int columns,
                        int spare, const Wgmma& wgmma) {
  Emitter& emitter = text.emitter();
  const DType dtype = emitter.graph()[layer.filter].type.dtype;
  const int panel = layer.work.panel_columns, tile = columns / layer.work.layers;
  const int64_t width = layer.work.columns / layer.work.layers;
  // Whether the vectors for some columns, such as a bias, fit beside `more` registers. The scales
  // and biases of eight bits are float32, and may leave no room for the next panel's.
  const auto holds_vectors = [&](int some, int more) {
    const int working = layer.work.result_size == 1 ? 40 : 56;
    return layer.work.vector_bytes * some / 16 + working + more <= spare;
  };
  const int part = t.part_registers(atom);
  const int ahead = holds_vectors(tile, part)                          ? tile / panel
                    : !is_narrow(dtype) || holds_vectors(2 * panel, 0) ? 1
                                                                       : 0;
  constants.insert(constants.end(),
                   {{"kResultColumns", width},
                    {"kColumns", tile},
                    {"kWgmmaColumns", wgmma.columns},
                    {"kPanelColumns", panel},
                    {"kTileHeight", t.height()},
                    {"kTileWidth", t.width()},
                    {"kConsumerRows", t.warpgroup_rows},
                    Constant::type("Result", format_as(emitter.graph()[layer.result].type.dtype)),
                    {"kHasResidual", layer.work.has_residual},
                    {"kPanelsAhead", ahead},
                    {"kPrefetchesEarly", part == 0 || holds_vectors(ahead * panel, part)}});
  std::string epilogue;
  text.out().block(
      fmt::format("namespace {}", name),
      [&] {
        text.config(atom, constants, shared, wgmmas_for(atom, wgmma));
        epilogue = layer.epilogue.print(text, "Epilogue");
      },
      "\n");

  Type type{emitter.graph()[layer.result].type.dtype, grid.sizes};
  type.shape.emplace_back(width);
  Shape strides;
  for (Expr rows : grid.strides) strides.push_back(rows * width);
  strides.emplace_back(1);
  TensorMap panels = boxes_of(strides, type, t.patches ? Ints{2, 8, panel} : Ints{16, panel});
  panels.rounds = false;
  const auto map_filter = [&](Value weights) {
    return map_interleaved(text, weights, layer.work.step_bytes / size_of(dtype), tile, panel);
  };
  const std::string filter = map_filter(layer.filter);
  const std::string result = text.tensor_map(emitter.result(layer.result), panels);
  const std::optional<Value> skip = layer.epilogue.residual();
  const std::string residual = skip ? text.tensor_map(emitter.dense(*skip), panels) : result;
  return fmt::format(
      "persistent::Layer<{0}::Config, {0}::Epilogue>{{{0}::{1}, {2}, {3}, {4}, {5}}}", name,
      epilogue, filter, result, residual,
      layer.partner ? "&" + map_filter(*layer.partner) : "nullptr");
}

Member print(const Product& product, const Json& tiling, Instantiation& text,
             const Problem& problem) {
  const auto t = tiling.get<PersistentTiling>();
  const auto [inputs, layer, next, work] =
      find_layers(product, text.emitter(), t.narrow_panels).value();
  const auto& [planar, view, lines, pixels, margins] = inputs[0];
  const Shape images(planar.result.begin(), planar.result.end() - 1);
  const Grid grid = t.patches
                        ? Grid{images, dense_strides(images)}
                        : Grid{{1, lines.size, pixels.size}, {0, lines.result, pixels.result}};
  const Window down = t.patches ? planar.down : Window{},
               along = t.patches ? planar.along : Window{};
  const int64_t slices = tiles_over(layer.work.columns, t.columns),
                depth_bytes = int64_t{layer.work.steps} * layer.work.step_bytes;
  const Footprint footprint = t.footprint(work);
  const int spare = t.spare_registers(layer.work);
  const Graph& graph = text.emitter().graph();

  std::vector<std::string> sizes, arguments{"trigger"};
  for (Expr size : grid.sizes) sizes.push_back(text.size(size));
  for (int axis : {1, 2}) sizes.push_back(text.size(grid.strides[axis]));
  for (const PersistentInput& input : inputs)
    arguments.push_back(input.print(text, t, layer.work.step_bytes));
  const std::string first = print_layer(
      text, "first", layer, *work.atom, grid, t,
      t.roles().constants({{"kDown", down},
                           {"kAlong", along},
                           {"kSteps", layer.work.steps / down.taps / along.taps},
                           {"kFirstSteps", layer.work.first_steps},
                           {"kStepBytes", layer.work.step_bytes},
                           {"kResident", t.resident},
                           {"kCluster", t.cluster},
                           {"kBand", t.resident ? 0 : band_of(slices, t.columns, depth_bytes)},
                           {"kBuffers", t.buffers}}),
      t.shared(work), t.columns, spare, {.columns = t.wgmma_columns(*work.atom)});
  const std::string second =
      next ? print_layer(
                 text, "second", *next, *atom_for(graph, graph[product.next->anchor]), grid, t,
                 {{"kSteps", next->work.steps}, {"kDepth", layer.work.columns}, {"kBuffers", 1}},
                 {}, whole_panels(next->work), spare,
                 {.columns = whole_panels(next->work), .left_in_registers = true})
           : "persistent::NoLayer{}";
  const std::string norm = print_norm(text, product);
  return {text.persist(t.grid(work), problem.target, t.cluster), footprint,
          fmt::format("persistent::Block({}, {}, {}, {}, {{{}}}, backwards).run({})", kOwnWorker,
                      first, second, norm, fmt::join(sizes, ", "), fmt::join(arguments, ", "))};
}

int part_columns(const Json& tiling) { return tiling.get<PersistentTiling>().columns; }

/// It stores no normalised rows, and holds its rows' parts in registers while it multiplies.
bool takes_norm(const Product& product, const PersistentTiling& t, const Graph& graph, int panel) {
  constexpr int64_t kMostRegisters = 32;
  const FoldedNorm& norm = product.norm.value();
  const RowParts& parts = norm.parts.value();
  return norm.outputs.empty() && packs_in_tiles(graph, product, panel) &&
         t.warpgroup_rows / 32 * tiles_over(parts.count, 4) * parts.floats() <= kMostRegisters;
}

bool serves(const Product& product, const Json& tiling, Emitter& emitter, const Problem& problem) {
  const auto t = tiling.get<PersistentTiling>();
  const std::optional<Persistent> found = find_layers(product, emitter, t.narrow_panels);
  return found && t.suits(found->work, problem.target) &&
         (!product.norm ||
          takes_norm(product, t, emitter.graph(), found->work.layer.panel_columns));
}

}  // namespace

const Form kPersistentForm{"persistent", offer, print, part_columns, serves};

}  // namespace cupola::cuda
