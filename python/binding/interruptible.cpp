#include "interruptible.h"

#include <nanobind/stl/string.h>
#include <unistd.h>

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace cupola::python {
namespace {

struct Report {
  std::string stage;
  int done, total;
};

class Job {
 public:
  void run(const std::function<void(const Progress&)>& work) {
    std::exception_ptr error;
    try {
      work([&](std::string_view stage, int done, int total) {
        const std::scoped_lock lock(mutex_);
        if (is_abandoned_) throw Abandoned();
        reports_.push_back({std::string(stage), done, total});
      });
    } catch (...) {
      error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    error_ = error;
    is_done_ = true;
    finished_.notify_one();
  }

  /// Waits a moment. Returns whether the job is over, and what it has reported meanwhile.
  std::pair<bool, std::vector<Report>> poll() {
    const nb::gil_scoped_release no_gil;
    std::unique_lock lock(mutex_);
    finished_.wait_for(lock, std::chrono::milliseconds(50), [&] { return is_done_; });
    return {is_done_, std::exchange(reports_, {})};
  }

  /// Returns whether the job is over.
  bool abandon() {
    const std::scoped_lock lock(mutex_);
    is_abandoned_ = true;
    return is_done_;
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct Abandoned : std::exception {};

  std::mutex mutex_;
  std::condition_variable finished_;
  std::vector<Report> reports_;
  std::exception_ptr error_;
  bool is_done_ = false, is_abandoned_ = false;
};

struct Straggler {
  std::shared_ptr<Job> job;
  std::thread thread;
  nb::object borrowed;
  pid_t process = getpid();  ///< A forked child does not have the thread.
};

/// Guarded by the GIL. Never destroyed, as Python has shut down by then.
std::list<Straggler>& stragglers() {
  static auto& all = *new std::list<Straggler>;
  return all;
}

/// Keeps the libraries that they are inside from being torn down under them.
void join_stragglers() {
  for (Straggler& each : stragglers()) {
    if (each.process == getpid() && each.thread.joinable()) each.thread.join();
  }
}

void forget_finished_stragglers() {
  stragglers().remove_if([](Straggler& each) {
    if (each.process != getpid() || !each.job->abandon()) return false;
    each.thread.join();
    return true;
  });
}

}  // namespace

void run_interruptibly(std::function<void(const Progress&)> work, nb::handle progress,
                       nb::object borrowed) {
  forget_finished_stragglers();
  const auto job = std::make_shared<Job>();
  std::thread thread([job, work = std::move(work)] { job->run(work); });
  try {
    for (bool is_over = false; !is_over;) {
      std::vector<Report> reports;
      std::tie(is_over, reports) = job->poll();
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      if (progress.is_none()) continue;
      for (const auto& [stage, done, total] : reports) progress(stage, done, total);
    }
  } catch (...) {
    job->abandon();
    stragglers().push_back({job, std::move(thread), std::move(borrowed)});
    // Handlers run latest first, so this one precedes those of the libraries opened so far.
    std::atexit(join_stragglers);
    throw;
  }
  {
    const nb::gil_scoped_release no_gil;
    thread.join();
  }
  job->rethrow();
}

}  // namespace cupola::python
