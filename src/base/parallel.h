#pragma once

#include <cstdint>
#include <functional>

namespace cupola {

/// How many cores this process may use.
int thread_count();

/// Calls `body(i)` for each i in [0, count) on a shared pool of threads, and rethrows the first
/// exception. If the pool is busy, as in a nested call, the caller does all the work itself.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);

}  // namespace cupola
