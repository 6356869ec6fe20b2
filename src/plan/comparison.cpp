#include "plan/comparison.h"

#include <algorithm>
#include <cmath>

#include "plan/foreign.h"

namespace cupola {
namespace {

using Space = Operand::Space;

/// Makes a plan's weights its last inputs, so that it loads none of its own. Gives them.
std::vector<Weight> take_weights(Plan& plan) {
  for (Step& step : plan.variants[0].steps) {
    for (Operand& operand : step.operands) {
      if (operand.space != Space::weight) continue;
      operand = {Space::input, static_cast<int>(plan.inputs.size()) + operand.index,
                 operand.offset};
    }
  }
  for (const Weight& weight : plan.weights) plan.inputs.push_back({DType::u8, {weight.bytes}});
  return std::exchange(plan.weights, {});
}

}  // namespace

void Comparison::crown(Fragment fragment) {
  if (!trial_) {
    upload_weights();
    trial_.emplace(*options_.device, fragment.plan, draws_for(graph_, options_.usual));
  }
  champion_ = load(std::move(fragment));
  microseconds_ = trial_->time(champion_.recorded, INFINITY);
}

bool Comparison::challenge(Fragment challenger) {
  Contender contender = load(std::move(challenger));
  const double margin = std::max(0.001 * microseconds_, 0.05);
  // Most lose at a glance. A win must hold up afresh, or luck would pile up over many tries.
  last_lead_ = lead(contender, 3);
  if (last_lead_ < margin / 2) return false;
  last_lead_ = lead(contender, 7);
  if (last_lead_ < margin) return false;
  champion_ = std::move(contender);
  microseconds_ = trial_->time(champion_.recorded, INFINITY);
  return true;
}

double Comparison::time_as_loaded(const Fragment& fragment) {
  const auto on_device = [&](const std::string& name) -> std::string_view {
    return {reinterpret_cast<const char*>(uploaded_.at(name).get()),
            weights_.at(name).bytes.view.size()};
  };
  Plan plan = fragment.plan;
  drop_foreign_steps(plan.variants[0], options_.supplied);
  const Executable executable(std::move(plan), compiler_.binaries(fragment), *options_.device,
                              on_device);
  return trial_->time(trial_->record(executable, 1), INFINITY);
}

double Comparison::lead(const Contender& challenger, int turns) {
  // The first turn of each only warms up.
  const std::vector<double> times =
      trial_->time_in_turns({&challenger.recorded, &champion_.recorded}, turns + 1, microseconds_);
  std::vector<double> leads;
  for (size_t i = 2; i < times.size(); i += 2) leads.push_back(times[i + 1] - times[i]);
  std::ranges::sort(leads);
  return leads[leads.size() / 2];
}

Comparison::Contender Comparison::load(Fragment fragment) {
  drop_foreign_steps(fragment.plan.variants[0], options_.supplied);
  const Binaries binaries = compiler_.binaries(fragment);
  Contender loaded;
  for (const Weight& weight : take_weights(fragment.plan)) {
    loaded.weights.push_back(place(weight, binaries));
  }
  const Executable executable(std::move(fragment.plan), binaries, *options_.device, {});
  if (!champion_.recorded.recording) trial_->keep_indices_in_range(executable, loaded.weights);
  loaded.recorded = trial_->record(executable, 1, loaded.weights);
  return loaded;
}

Memory Comparison::place(const Weight& weight, const Binaries& binaries) {
  if (!weight.pack) return uploaded_.at(weight.sources[0]);
  std::weak_ptr<std::byte>& known = packed_[Json(weight).dump()];
  if (Memory packed = known.lock()) return packed;

  const Step& pack = *weight.pack;
  Memory packed = options_.device->allocate(aligned(weight.bytes));
  std::vector<void*> operands;
  for (const Operand& operand : pack.operands) {
    const bool is_result = operand.space == Space::output;
    operands.push_back((is_result ? packed : uploaded_.at(weight.sources[operand.index])).get());
  }
  const auto task =
      options_.device->prepare(pack, pack.code.empty() ? "" : binaries.at(pack.code).view, {});
  options_.device->execute([&](Stream stream) { task->launch(operands, stream); });
  known = packed;
  return packed;
}

/// Into one allocation, since making and releasing one for each takes longer than the copies.
void Comparison::upload_weights() {
  int64_t total = 0;
  for (const auto& [name, tensor] : weights_) total += aligned(std::ssize(tensor.bytes.view));
  const Memory all = options_.device->allocate(total);
  std::byte* next = all.get();
  for (const auto& [name, tensor] : weights_) {
    const std::string_view bytes = tensor.bytes.view;
    options_.device->copy(next, bytes.data(), std::ssize(bytes));
    tensor.bytes.evict();
    uploaded_[name] = Memory(all, std::exchange(next, next + aligned(std::ssize(bytes))));
  }
}

}  // namespace cupola
