#include "cpu/interpreter/interpreter.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

class ProgramTask final : public Task {
 public:
  explicit ProgramTask(Routine routine)
      : routine_(std::move(routine)),
        traversal_(routine_.rows == 0 ? Traversal{1, 1, 1} : choose_traversal(routine_)) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kOperationsInCycle = 4;
    const int64_t elements =
        routine_.columns * (traversal_.is_along_columns() ? 1 : traversal_.width);
    const int64_t cycles = elements * std::ssize(routine_.operations) / kOperationsInCycle;
    const auto run = [&](int64_t begin, int64_t end) {
      Interpreter interpreter(routine_, traversal_, operands);
      for (int64_t i = begin; i < end; ++i) interpreter.run(strip_at(routine_, traversal_, i));
    };
    const int64_t strips = strip_count(routine_, traversal_);
    routine_.is_serial ? run(0, strips) : parallel_ranges(strips, cycles, run);
  }

 private:
  Routine routine_;
  Traversal traversal_;
};

}  // namespace

std::shared_ptr<const Task> prepare_program(const Json& parameters, const Bindings& sizes) {
  const Ints elements = evaluate_at(parameters.at("elements"), sizes);
  return std::make_shared<ProgramTask>(
      translate(parameters.at("program").get<Program>(), elements, sizes));
}

}  // namespace cupola::cpu
