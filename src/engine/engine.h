#pragma once

// The one place above both the compiler and the runtime.

#include <mutex>
#include <set>

#include "engine/live.h"
#include "engine/weight_pool.h"
#include "plan/planner.h"
#include "runtime/signature.h"

namespace cupola {

/// A model as the front end lowers it.
struct Model {
  Graph graph;
  HostTensors weights;               ///< The engine keeps copies of these.
  std::set<std::string> state_keys;  ///< Which weights are in the model's state_dict.
  std::vector<std::string> input_names;
  Bindings usual;
  /// Whether it is to be planned for CompiledModel::as_live(). It is then on no device until that.
  bool is_live = false;
  /// The weights that nothing else holds, which the engine may therefore keep as they are.
  std::set<std::string> owned = {};
  Binaries code = {};  ///< What its launches name.
  /// Whether other engines will hold the same weights, so that to pack one would make a copy.
  bool shares_weights = false;
};

struct CompileOptions {
  /// Where the engine is to run: "cpu" or "cuda:0"; or, for a GPU that is absent, "sm_90".
  std::string place;
  std::optional<DType> precision;
  int level;
  Progress progress;
  /// Lets tests put tactics of their own before the planner.
  PlanOptions (*adjust)(const PlanOptions&) = nullptr;
  /// Which of optional_rewrites() to leave out.
  std::set<std::string> without = {};
  /// Whether a GPU that lacks FP8 may multiply it in 16 bits, as it does for a saved engine.
  bool may_widen_fp8 = false;
};

/// An engine: all that a file holds of it, and that on a device. Only its weights ever change, and
/// any thread may use it.
class CompiledModel {
 public:
  /// With no device, it can be saved but not run. `replanned` is why it has a new plan, if it has.
  /// It joins `pool` with the weights that have identities.
  CompiledModel(Contents contents, Device* device, std::optional<std::string> replanned = {},
                WeightPool* pool = nullptr);

  static std::shared_ptr<CompiledModel> compile(const Model& model, const CompileOptions& options);

  [[nodiscard]] const Plan& plan() const { return contents_.plan; }
  [[nodiscard]] const Signature& signature() const { return signature_; }
  /// Null if the engine is on no device.
  [[nodiscard]] std::shared_ptr<const Executable> executable() const { return executable_; }
  [[nodiscard]] const std::optional<std::string>& replanned() const { return replanned_; }
  /// Throws EngineFileError if its weights lie in a file that has been overwritten.
  [[nodiscard]] Contents contents() const;

  /// What the report shows: the target, and the memory and the steps at some sizes.
  [[nodiscard]] Json describe(const Bindings& sizes) const;

  /// The tensors of a state_dict that fold() reads.
  [[nodiscard]] std::map<std::string, Type> state_types() const;
  /// The folded weights that follow from `state`. Throws InputError if it does not fit.
  [[nodiscard]] HostTensors fold(const HostTensors& state) const;
  /// Takes what fold() gave, once the calls in flight are done.
  void refit(const HostTensors& folded);
  /// An engine with the same plan and these weights, but for any in `folded`. It shares them only
  /// with the engines of `pool`.
  [[nodiscard]] std::shared_ptr<CompiledModel> copy(const HostTensors& folded = {},
                                                    WeightPool* pool = nullptr) const;

  /// An engine with the same plan, on `device`, that reads the tensors of the state_dict where they
  /// lie. It cannot be saved or refitted, but its copy() with all of them folded can.
  [[nodiscard]] std::shared_ptr<CompiledModel> as_live(Device& device,
                                                       const AxisOrders& orders) const;
  /// Null unless it came from as_live().
  [[nodiscard]] const LivePlan* live() const { return live_ ? &*live_ : nullptr; }

 private:
  [[nodiscard]] Recipe recipe() const;

  mutable PerProcess<std::mutex> mutex_;  ///< Guards the weights in `contents_`.
  Contents contents_;
  Signature signature_;
  std::shared_ptr<Executable> executable_;
  std::optional<std::string> replanned_;
  std::optional<LivePlan> live_;
  int64_t borrowed_bytes_ = 0;
};

}  // namespace cupola
