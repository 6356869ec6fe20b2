#pragma once

// What a back end says of each kind of step that it runs. docs/engine-file.md defines the kinds.

#include "runtime/device.h"

namespace cupola {

/// The bytes that a step touches, counted from an operand's address.
struct Reach {
  int64_t low = 0, high = 0;
  int64_t alignment = 1;  ///< That it needs of the address.

  static Reach strided(const Ints& shape, const Ints& strides, DType dtype);
  static Reach dense(const Ints& shape, DType dtype);
};
using Reaches = std::vector<Reach>;

/// Reads the parameters of a step that came from a file. It throws Error for absurd ones.
class Parameters {
 public:
  Parameters(const Step& step, const Bindings& sizes) : step_(step), sizes_(sizes) {}

  const Json& operator[](const char* name) const { return step_.parameters.at(name); }
  /// One that earlier files lack, and is then false.
  [[nodiscard]] bool flag(const char* name) const { return step_.parameters.value(name, false); }
  [[nodiscard]] size_t operands() const { return step_.operands.size(); }

  [[nodiscard]] int64_t integer(const Json& json) const;
  [[nodiscard]] Ints integers(const Json& json) const;
  /// These two are not negative.
  [[nodiscard]] int64_t size(const char* name) const;
  [[nodiscard]] Ints shape(const char* name) const;

  void expect(bool condition) const;

 private:
  const Step& step_;
  const Bindings& sizes_;
};

struct StepKind {
  std::string_view name;
  /// Checks the parameters, and gives one for each operand. Null if the step must have code, which
  /// alone knows them.
  Reaches (*reach)(const Parameters& parameters);
  /// As Device::prepare(), for a device of this back end.
  std::shared_ptr<const Task> (*prepare)(Device& device, const Step& step, std::string_view binary,
                                         const Bindings& sizes);
};

/// All of one back end's.
struct StepKinds {
  std::vector<StepKind> all;

  /// Null for a kind from a later version.
  [[nodiscard]] const StepKind* find(const Step& step) const;
  /// One for each operand, which is empty if it is not known. Throws Error if the parameters do not
  /// fit the operands or each other.
  [[nodiscard]] Reaches reach_of(const Step& step, const Bindings& sizes) const;
};

}  // namespace cupola
