#pragma once

#include "cpu/interpreter/routine.h"

namespace cupola::cpu {

/// How a routine's rows and columns are laid across lanes.
struct Traversal {
  /// How many rows lie between one lane and the next. If 0, lanes are the columns of one row.
  int64_t row_step;
  /// The most lanes in a run.
  int64_t width;
  /// How far the lanes go in all, `width` at a time.
  int64_t length;

  [[nodiscard]] bool is_along_columns() const { return row_step == 0; }
};

/// Picks the axis whose runs are longest and most nearly contiguous. The routine must have rows.
Traversal choose_traversal(const Routine& routine);

/// The rows `first + i * row_step`, for i below `lanes`.
struct Strip {
  int64_t first, lanes;
};

/// The strips cover each row once. Successive ones lie side by side if they can, else end to end.
int64_t strip_count(const Routine& routine, Traversal traversal);
Strip strip_at(const Routine& routine, Traversal traversal, int64_t index);

}  // namespace cupola::cpu
