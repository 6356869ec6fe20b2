// Saving and loading. docs/engine-file.md describes the manifest.

#include "base/check.h"
#include "engine/engine.h"
#include "engine/places.h"
#include "runtime/engine_file.h"

namespace cupola {
namespace {

constexpr std::string_view kWeights = "weights/", kConstants = "constants/", kCode = "code/";

HostTensors in_folder(const HostTensors& tensors, std::string_view folder) {
  HostTensors found;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(folder)) found[name.substr(folder.size())] = tensor;
  }
  return found;
}

Engine::Contents read_contents(const EngineFile& file) {
  const Json& manifest = file.manifest;
  Engine::Contents contents{manifest.at("graph"),
                            manifest.at("recipe"),
                            manifest.at("level"),
                            in_folder(file.tensors, kWeights),
                            in_folder(file.tensors, kConstants),
                            {manifest.at("plan"), {}}};
  for (const auto& [name, code] : in_folder(file.tensors, kCode)) {
    contents.planned.binaries[name] = code.bytes;
  }
  return contents;
}

/// Why a plan for `built` cannot be trusted on `here`, if it cannot.
std::optional<std::string> mismatch(const Target& built, const Target& here) {
  if (built.architecture != here.architecture) {
    return fmt::format("it was built for {}, and this is {}", built.architecture,
                       here.architecture);
  }
  if (built.shared_bytes > here.shared_bytes) return "this GPU has less shared memory";
  for (const auto& [library, version] : built.libraries) {
    const auto found = here.libraries.find(library);
    if (found == here.libraries.end() || found->second != version) {
      return fmt::format("it was tuned with {} {}, and this is another version", library, version);
    }
  }
  return std::nullopt;
}

}  // namespace

void Engine::save(const std::filesystem::path& path, std::string_view front) const {
  EngineFile file{{{"written_by", CUPOLA_VERSION},
                   {"graph", contents_.graph},
                   {"recipe", contents_.recipe},
                   {"level", contents_.level},
                   {"plan", plan()},
                   {"front", front}},
                  {}};
  for (const auto& [name, tensor] : contents_.weights)
    file.tensors[std::string(kWeights) + name] = tensor;
  for (const auto& [name, tensor] : contents_.constants)
    file.tensors[std::string(kConstants) + name] = tensor;
  for (const auto& [name, code] : contents_.planned.binaries) {
    file.tensors[std::string(kCode) + name] = {{DType::u8, {std::ssize(code.view)}}, code};
  }
  write_engine_file(path, file);
}

std::pair<Engine, std::string> Engine::load(const std::filesystem::path& path,
                                            const std::optional<std::string>& device) {
  const EngineFile file = read_engine_file(path);
  const auto malformed = [&](const std::exception& error) {
    return EngineFileError(fmt::format("cannot load {}: its manifest is malformed ({}).",
                                       path.string(), error.what()));
  };
  try {
    Contents contents = read_contents(file);
    const Plan saved = contents.planned.plan;
    const std::string place =
        device.value_or(saved.target.architecture == "cpu" ? "cpu" : "cuda:0");
    Device& here = open_device(place);

    const std::optional<std::string> reason = mismatch(saved.target, here.target());
    if (reason) {
      PlanOptions planning = options_for(place);
      planning.usual = saved.usual;
      planning.level = contents.level;
      contents.planned = make_plan(contents.graph, contents.weights, planning);
      contents.planned.plan.input_names = saved.input_names;
    }
    Engine engine(std::move(contents), &here);
    engine.replanned_ = reason;
    return {std::move(engine), file.manifest.at("front")};
  } catch (const Json::exception& error) {
    throw malformed(error);
  } catch (const std::out_of_range& error) {
    throw malformed(error);
  }
}

}  // namespace cupola
