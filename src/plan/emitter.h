#pragma once

#include "ir/analysis.h"
#include "ir/builder.h"
#include "plan/tactic.h"

namespace cupola {

/// The plan for one region, whose inputs and outputs are the region's. A weight's source is the
/// number of one of those inputs, as text.
struct Fragment {
  Plan plan;
  Sources sources;
};

/// What a tactic builds its steps with. It tracks which values are in memory, and where. Any other
/// value that a tactic asks for, it computes with a generic step: at load if only weights go into
/// it, and otherwise in each call. So a tactic states the layouts that it needs, as views.
class Emitter {
 public:
  /// Who will use an address. A library's cannot be patched in a recording, so a small call gets
  /// copies of the caller's tensors.
  enum class User : uint8_t { kernel, library };

  /// Strides are in elements, and 0 for an axis of size 1.
  struct Strided {
    Operand operand;
    Shape strides;
  };

  Emitter(const Backend& backend, const Problem& problem);
  Emitter(const Emitter&) = delete;
  Emitter& operator=(const Emitter&) = delete;

  /// On a copy of the region's graph, with the same numbering, for tactics to add to.
  Builder& builder() { return builder_; }
  [[nodiscard]] const Graph& graph() const { return graph_; }
  /// Whether it can be computed at load. Narrow weights are widened only in a call.
  [[nodiscard]] bool is_weight(Value value) const;
  /// Whether it is a view of a weight in the model's own memory, which is best read as it lies.
  [[nodiscard]] bool is_live(Value value) const;

  /// Where `value` can be read as it lies, if it is a strided view of something in memory.
  std::optional<Strided> view(Value value, User user = User::kernel);
  /// `value`, dense and aligned to kAlignment, copied or computed if need be.
  Operand dense(Value value, User user = User::kernel);
  /// Where the next step must write `value`, dense: the region's output if possible.
  Operand result(Value value, User user = User::kernel);
  /// From now on, generic steps read `equal` wherever the graph has `value`.
  void replace(Value value, Value equal);

  Operand scratch(Expr bytes);
  Operand workspace(int64_t bytes);
  void add(Step step);
  /// For a tactic with several main steps: the report rates the one added last by this `work`.
  void describe(const Graph& work, std::string_view tactic);
  /// The step added last is right even if its `result` is at the very address of `input`, which may
  /// be a view. The linker puts it there if the sizes are equal and no later step reads `input`.
  void allow_in_place(Value result, Value input);
  /// The same for each input that goes into `results` only element by element. One thread must
  /// load the operands of an element of them all, and only then store that element, once.
  void allow_over_residuals(const Values& results);
  Sources& sources() { return fragment_.sources; }

  /// The graph that computes `roots` from what is in memory, and from what is `given`.
  [[nodiscard]] Subgraph remainder(const Values& roots, const Values& given = {}) const;

  /// Turns the inputs and outputs of a remainder() into addresses: those of its `leaves`, and the
  /// result() of each of its `roots`.
  void place(std::span<Operand> operands, const Values& leaves, const Values& roots);

  /// Computes the outputs that no step has written.
  Fragment finish() &&;

 private:
  [[nodiscard]] bool is_placed(Value value) const;
  Operand place_of(Value value);
  [[nodiscard]] bool is_hidden_from_libraries(const Operand& operand) const;
  Operand add_weight(Weight weight);
  Operand pack(Value value);
  void compute(const Values& values, const std::vector<Operand>& destinations);
  Variant& variant() { return fragment_.plan.variants[0]; }

  const Backend& backend_;
  const Problem& problem_;
  Graph graph_;
  Builder builder_;
  Fragment fragment_;
  std::map<Value, Operand> places_;
  std::map<Value, Value> replacements_;
};

}  // namespace cupola
