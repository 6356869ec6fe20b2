#pragma once

#include "binding.h"
#include "plan/planner.h"

namespace cupola::python {

/// Runs `work` on a thread of its own, while this one passes its progress to Python and watches
/// for Ctrl-C. One kernel may take NVRTC many seconds, so an interrupt does not wait for `work`,
/// which stops when it next reports progress. It must therefore own all that it uses, apart from
/// what `borrowed` keeps alive. `progress` may be None.
void run_interruptibly(std::function<void(const Progress&)> work, nb::handle progress,
                       nb::object borrowed = {});

}  // namespace cupola::python
