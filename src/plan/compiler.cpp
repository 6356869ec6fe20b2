#include "plan/compiler.h"

#include <algorithm>
#include <atomic>

#include "base/check.h"
#include "base/dump.h"
#include "base/parallel.h"

namespace cupola {
namespace {

std::atomic<int64_t> compiled = 0;

/// The thread that times kernels must keep ahead of the device, so it gets a core to itself if one
/// can be spared.
int most_threads(const PlanOptions& options) {
  const bool spares_one = options.device && options.level > 0 && thread_count() > 2;
  return thread_count() - (spares_one ? 1 : 0);
}

}  // namespace

Compiler::~Compiler() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Compiler::enqueue(const Sources& sources, bool is_urgent) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, source] : sources) {
    const auto [entry, is_new] = kernels_.try_emplace(name);
    Kernel& kernel = entry->second;
    if (is_new) kernel = {name, source};
    if (is_urgent && kernel.state == Kernel::State::queued) {
      queue_.push_front(&kernel);
    } else if (is_new) {
      queue_.push_back(&kernel);
    }
    if (is_new) has_work_.notify_one();
  }
  const auto wanted = std::min<int64_t>(std::ssize(kernels_) - done_, most_threads(options_));
  while (std::ssize(threads_) < wanted) threads_.emplace_back([this] { work(); });
}

Compiler::Kernel* Compiler::take_next() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return is_closing_ || !queue_.empty(); });
    if (is_closing_) return nullptr;
    Kernel* kernel = queue_.front();
    queue_.pop_front();
    if (kernel->state != Kernel::State::queued) continue;
    kernel->state = Kernel::State::running;
    return kernel;
  }
}

void Compiler::work() {
  while (Kernel* kernel = take_next()) {
    std::exception_ptr failure;
    try {
      dump(kernel->name + ".cu", [&] { return kernel->source; });
      kernel->binary = Bytes::own(options_.backend.compile(kernel->source, options_.target));
    } catch (const InternalError&) {
      kernel->refusal = std::current_exception();
    } catch (...) {
      failure = std::current_exception();
    }
    ++compiled;
    const std::scoped_lock lock(mutex_);
    kernel->state = Kernel::State::done;
    ++done_;
    if (!failure_) failure_ = failure;
    has_result_.notify_all();
  }
}

void Compiler::wait(const Sources& sources) {
  hurry(sources);
  std::unique_lock lock(mutex_);
  for (const auto& [name, source] : sources) {
    while (!failure_ && kernels_.at(name).state != Kernel::State::done) {
      has_result_.wait(lock);
      options_.progress("compiling kernels", done_, static_cast<int>(kernels_.size()));
    }
  }
  if (failure_) std::rethrow_exception(failure_);
}

Binaries Compiler::binaries(const Fragment& fragment) {
  wait(fragment.sources);
  const std::scoped_lock lock(mutex_);
  Binaries used;
  const auto use = [&](const Step& step) {
    if (step.code.empty()) return;
    if (const auto supplied = options_.supplied.find(step.code);
        supplied != options_.supplied.end()) {
      used.insert(*supplied);
      return;
    }
    const Kernel& kernel = kernels_.at(step.code);
    if (kernel.refusal) std::rethrow_exception(kernel.refusal);
    used[step.code] = kernel.binary;
  };
  for (const Variant& variant : fragment.plan.variants) std::ranges::for_each(variant.steps, use);
  for (const Weight& weight : fragment.plan.weights) {
    if (weight.pack) use(*weight.pack);
  }
  return used;
}

int64_t kernels_compiled() { return compiled; }

}  // namespace cupola
