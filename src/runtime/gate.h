#pragma once

#include <atomic>
#include <mutex>
#include <shared_mutex>

namespace cupola {

/// Lets in many calls at once, or one change. A plain shared mutex would keep the change waiting
/// for as long as calls overlap; here later calls queue behind it.
class Gate {
 public:
  using Pass = std::shared_lock<std::shared_mutex>;

  [[nodiscard]] Pass enter() {
    if (is_closing_.load(std::memory_order_relaxed)) [[unlikely]] {
      const std::scoped_lock turn(turnstile_);
    }
    return Pass(room_);
  }

  [[nodiscard]] std::unique_lock<std::shared_mutex> close() {
    const std::scoped_lock turn(turnstile_);
    is_closing_ = true;
    std::unique_lock alone(room_);
    is_closing_ = false;
    return alone;
  }

 private:
  std::atomic<bool> is_closing_ = false;
  std::mutex turnstile_;
  std::shared_mutex room_;
};

}  // namespace cupola
