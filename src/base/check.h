#pragma once

#include <cupola/error.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

namespace cupola {

/// A broken invariant: Cupola's fault, never the user's.
class InternalError : public Error {
 public:
  explicit InternalError(const std::string& what) : Error("internal error in Cupola: " + what) {}
};

template <class E = InternalError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw E(fmt::format(message, std::forward<Args>(args)...));
}

template <class E = InternalError, class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) [[unlikely]] {
    fail<E>(message, std::forward<Args>(args)...);
  }
}

}  // namespace cupola
