#pragma once

#include <cupola/cupola.h>

#include "api/counted.h"
#include "api/interface.h"
#include "engine/engine.h"

namespace cupola {

static_assert(static_cast<int>(DataType::float8_e5m2) == static_cast<int>(DType::e5m2));

/// The two list the same types in the same order.
inline DType internal(DataType dtype) { return static_cast<DType>(dtype); }

/// The engine for some of a model's sizes. Most models have one for all of them.
struct Case {
  /// `described` is the front end's interface. Throws for explain_damage().
  Case(std::shared_ptr<const CompiledModel> engine, const Json& described);

  /// Whether it is for these inputs' shapes.
  [[nodiscard]] bool takes(const std::vector<Tensor>& given) const;
  /// Checks the inputs' types, and finds the sizes of the symbols. Throws InputError.
  [[nodiscard]] Bindings bind(const std::vector<Tensor>& given) const;

  std::shared_ptr<const CompiledModel> model;
  Interface interface;
  std::vector<TensorSpec> inputs, outputs;
  std::vector<Type> output_types;  ///< Like `outputs`, without those that overwrite an input.
  Counted counted;
};

}  // namespace cupola
