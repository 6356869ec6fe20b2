#pragma once

// What C++ needs of the JSON in which the Python front describes a model's calls.

#include <span>

#include "runtime/signature.h"

namespace cupola {

class Interface {
 public:
  /// Throws for explain_damage().
  Interface(std::string_view front, const Plan& plan);

  /// Where the model returned each output, such as "logits" or "hidden_states.2".
  [[nodiscard]] std::string output_name(int output) const;

  /// Throws InputError if the model was captured under a condition that these sizes do not meet.
  /// They must fit the signature.
  void check_conditions(std::span<const Argument> inputs) const;

 private:
  /// An axis whose size is `scale` * symbol + `offset`.
  struct Source {
    size_t input, axis;
    int64_t scale, offset;
  };

  void name_outputs(const Json& tree, const std::string& path);

  std::vector<std::string> input_names_;
  std::map<std::string, Source> sources_;
  std::vector<Json> conditions_;
  std::map<int, std::string> output_names_;
};

}  // namespace cupola
