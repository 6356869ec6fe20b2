#include "engine/bundle.h"

#include <system_error>

#include "base/check.h"
#include "engine/places.h"
#include "engine/replan.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;

Device& default_device(const Target& built) {
  try {
    return open_device(built.architecture == "cpu" ? "cpu" : "cuda:0");
  } catch (const DeviceError& error) {
    fail<DeviceError>("the engine was built for {}: {} Or load it with the device \"cpu\".",
                      built.architecture, error.what());
  }
}

std::shared_ptr<CompiledModel> place(Contents contents, const LoadOptions& options,
                                     WeightPool& pool) {
  if (options.device == "none") {
    return std::make_shared<CompiledModel>(std::move(contents), nullptr, std::nullopt, &pool);
  }
  const Target& built = contents.plan.target;
  Device& device = options.device ? open_device(*options.device) : default_device(built);
  std::optional<std::string> reason = mismatch(contents.plan, device.target());
  if (reason) {
    if (const auto notice = plan_again(contents, device, options.progress))
      *reason += ". " + *notice;
  }
  return std::make_shared<CompiledModel>(std::move(contents), &device, reason, &pool);
}

Bundle read(std::string_view name, const std::function<Bytes()>& source,
            const LoadOptions& options) {
  const std::string action = fmt::format("cannot load {}", name);
  Bundle bundle;
  Manifest manifest;
  explain_damage(action, [&] {
    const Bytes bytes = source();
    EngineFile file = decode(bytes);
    bytes.evict();
    bundle.version = file.version;
    manifest = read_manifest(std::move(file));
  });
  options.inspect(manifest);
  bundle.front = std::move(manifest.front);
  explain_damage(action, [&] {
    WeightPool pool;
    for (Contents& contents : manifest.engines) {
      bundle.engines.push_back(place(std::move(contents), options, pool));
    }
  });
  return bundle;
}

}  // namespace

Bundle Bundle::load(const fs::path& path, const LoadOptions& options) {
  return read(path.string(), [&] { return map_file(path); }, options);
}

Bundle Bundle::load(const Bytes& bytes, const LoadOptions& options) {
  return read("the engine's bytes", [&] { return bytes; }, options);
}

std::vector<Bytes> Bundle::encode() const {
  Manifest manifest{{}, front};
  for (const auto& engine : engines) manifest.engines.push_back(engine->contents());
  const EngineFile file = write_manifest(manifest);
  std::vector<Bytes> pieces;
  // What saves must load, so the reader's own checks come first.
  explain_damage("cannot save an engine that would not load again", [&] {
    for (const Contents& contents : read_manifest(file).engines) {
      (void)contents.read_graph();
      (void)contents.read_recipe();
    }
    pieces = cupola::encode(file);
  });
  return pieces;
}

void Bundle::save(const fs::path& path) const {
  const std::vector<Bytes> pieces = encode();
  std::vector<std::string_view> views;
  for (const Bytes& piece : pieces) views.push_back(piece.view);
  save_file(path, views);
}

void save_file(const fs::path& path, std::span<const std::string_view> pieces) {
  try {
    require<EngineFileError>(!fs::exists(path) || fs::is_regular_file(path),
                             "cannot save to {}: it is not a regular file", path.string());
    replace_file(path, pieces, true);
  } catch (const std::system_error& error) {
    fail<EngineFileError>("cannot save to {}: {}. Any earlier file there is as it was.",
                          path.string(), error.code().message());
  }
}

}  // namespace cupola
