#include <algorithm>

#include "api/state.h"
#include "base/check.h"
#include "engine/bundle.h"
#include "ir/rows.h"

namespace cupola {
namespace {

void refuse_pytorch(const std::filesystem::path& path, const Manifest& manifest) {
  const std::vector<std::string>& ops = manifest.front.in_pytorch;
  require<UnsupportedError>(ops.empty() && !manifest.engines.empty(),
                            "{} leaves {} to PyTorch, so only Python can run it. Compile with "
                            "fallback=False to see where the model uses them.",
                            path.string(), fmt::join(ops, ", "));
}

/// Makes room for another case's tensors. One of another rank leaves its spec as it is.
void widen(std::vector<TensorSpec>& specs, const std::vector<TensorSpec>& others) {
  require<UnsupportedError>(
      std::ranges::equal(specs, others, {}, &TensorSpec::dtype, &TensorSpec::dtype),
      "the number or the dtypes of the model's results depend on its inputs' sizes, so only Python "
      "can run it. Compile it for a narrower range.");
  for (size_t i = 0; i < specs.size(); ++i) {
    specs[i].is_updated |= others[i].is_updated;
    if (specs[i].shape.size() != others[i].shape.size()) continue;
    for (size_t axis = 0; axis < specs[i].shape.size(); ++axis) {
      Dimension& size = specs[i].shape[axis];
      const Dimension& other = others[i].shape[axis];
      if (size.min == size.max && other.min < other.max) size.formula = other.formula;
      size.min = std::min(size.min, other.min);
      size.max = std::max(size.max, other.max);
      size.is_counted |= other.is_counted;
    }
  }
}

}  // namespace

std::string_view name_of(DataType dtype) { return long_name(internal(dtype)); }

size_t bytes_of(DataType dtype, const std::vector<int64_t>& shape) {
  size_t bytes = size_of(internal(dtype));
  for (int64_t size : shape) bytes *= size;
  return bytes;
}

Engine Engine::load(const std::filesystem::path& path, const std::string& device) {
  LoadOptions options{.inspect = [&](const Manifest& found) { refuse_pytorch(path, found); }};
  if (!device.empty()) options.device = device;
  const Bundle bundle = Bundle::load(path, options);
  const std::shared_ptr<const CompiledModel> model = bundle.engines[0];
  require<DeviceError>(model->executable() != nullptr, "{:?} is not a device", device);
  if (model->replanned()) {
    fmt::print(stderr, "cupola: {} was planned again on loading: {}\n", path.filename().string(),
               *model->replanned());
  }

  const auto state = std::make_shared<State>();
  explain_damage("cannot load " + path.string(), [&] {
    const Json front = parse_limited(bundle.front.json);
    const Json& interface = front.at("interface");
    Json cases = interface.value("cases", Json::array());
    if (cases.empty()) cases.push_back(interface);
    // Those after a language model's step choose tokens for Python's generate().
    const size_t engines = bundle.engines.size();
    require<Error>(front.contains("generation") ? cases.size() <= engines : cases.size() == engines,
                   "it has {} engines for {} cases", engines, cases.size());
    for (size_t i = 0; i < cases.size(); ++i)
      state->cases.emplace_back(bundle.engines[i], cases[i]);
    state->inputs = state->cases[0].inputs;
    state->outputs = state->cases[0].outputs;
    for (size_t i = 0; i < state->inputs.size(); ++i) {
      const auto saved = bundle.front.tensors.find("state/" + state->inputs[i].name);
      if (saved == bundle.front.tensors.end()) continue;
      const std::string bytes(saved->second.bytes.view);
      require<Error>(model->plan().inputs[i].bytes() == std::ssize(bytes), "{:?} has another size",
                     saved->first);
      state->inputs[i].initial = state->initial.emplace_back(Bytes::own(bytes)).view;
    }
  });
  for (const Case& each : state->cases) {
    each.interface.refuse_strided_inputs();
    widen(state->inputs, each.inputs);
    widen(state->outputs, each.outputs);
  }
  return Engine(state);
}

std::string Engine::device() const { return state_->cases[0].model->executable()->device().name(); }
const std::vector<TensorSpec>& Engine::inputs() const { return state_->inputs; }
const std::vector<TensorSpec>& Engine::outputs() const { return state_->outputs; }

std::vector<Ints> Engine::output_shapes(const std::vector<Tensor>& inputs) const {
  const Case& chosen = state_->cases[state_->choose(inputs)];
  const Bindings sizes = chosen.bind(inputs);
  std::vector<Ints> shapes;
  for (const Type& type : chosen.output_types) shapes.push_back(evaluate(type.shape, sizes));
  return shapes;
}

bool Engine::has_independent_rows() const {
  const auto is_empty = [](const Dimension& size) { return size.max == 0; };
  int branches = 0;
  bool is_proved = true;
  explain_damage("cannot read the engine's graph", [&] {
    for (const Case& each : state_->cases) {
      const auto shape = each.inputs.empty() ? std::vector<Dimension>() : each.inputs[0].shape;
      if (!shape.empty() && is_empty(shape[0])) continue;  // It has no rows.
      branches += std::ranges::none_of(shape, is_empty);
      is_proved &= cupola::has_independent_rows(each.model->contents().read_graph());
    }
  });
  return is_proved && branches == 1;  // A joined call could take another branch than its parts.
}

size_t Engine::State::choose(const std::vector<Tensor>& given) const {
  if (cases.size() == 1) return 0;
  cases[0].model->signature().check_count(given.size());
  const auto found =
      std::ranges::find_if(cases, [&](const Case& each) { return each.takes(given); });
  if (found != cases.end()) return found - cases.begin();
  std::vector<std::string> shapes;
  for (size_t i = 0; i < given.size(); ++i) {
    shapes.push_back(fmt::format("'{}' has shape {}", inputs[i].name, given[i].shape));
  }
  fail<InputError>("{}, but the model was captured for no such sizes. Compile it for them.",
                   fmt::join(shapes, " and "));
}

}  // namespace cupola
