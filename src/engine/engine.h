#pragma once

// The one place above both the compiler and the runtime.

#include <filesystem>
#include <set>

#include "ir/graph.h"
#include "plan/planner.h"
#include "runtime/executable.h"
#include "runtime/signature.h"

namespace cupola {

/// A model as the front end lowers it.
struct Model {
  Graph graph;
  HostTensors weights;               ///< The engine keeps copies, and none of these.
  std::set<std::string> state_keys;  ///< Which weights are in the model's state_dict.
  std::vector<std::string> input_names;
  Bindings usual;
};

struct CompileOptions {
  /// Where the engine is to run: "cpu" or "cuda:0"; or, for a GPU that is absent, "sm_90".
  std::string place;
  std::optional<DType> precision;
  int level;
  Progress progress;
};

/// A compiled model: all that its file holds, and that on a device. It does not change.
class Engine {
 public:
  /// What the file holds. The graph and the recipe stay JSON until something needs them.
  struct Contents {
    Json graph, recipe;
    int level;
    HostTensors weights;    ///< Folded, in their logical layout.
    HostTensors constants;  ///< What the recipe reads that no state_dict has.
    Planned planned;
  };

  static Engine compile(const Model& model, const CompileOptions& options);

  /// Returns the engine, and the `front` that it was saved with. With no `device` it goes to the
  /// CPU or the first GPU, as it was built. On another kind of device it is planned again.
  static std::pair<Engine, std::string> load(const std::filesystem::path& path,
                                             const std::optional<std::string>& device);
  /// `front` is JSON that the file keeps for the caller.
  void save(const std::filesystem::path& path, std::string_view front) const;

  [[nodiscard]] const Plan& plan() const { return contents_.planned.plan; }
  [[nodiscard]] const Signature& signature() const { return signature_; }
  /// Null if the engine was built for a GPU that is absent.
  [[nodiscard]] const std::shared_ptr<const Executable>& executable() const { return executable_; }

  /// What the report shows: the target, the memory and the steps at the usual sizes.
  [[nodiscard]] Json describe() const;

 private:
  Engine(Contents contents, Device* device);

  Contents contents_;
  Signature signature_;
  std::shared_ptr<const Executable> executable_;
  std::optional<std::string> replanned_;
};

}  // namespace cupola
