#pragma once

#include "ir/graph.h"
#include "runtime/plan.h"

namespace cupola {

/// The names of a graph's ops, views and leaves aside; "copy" if that leaves none.
std::vector<std::string> work_in(const Graph& graph);

/// Says of the steps that run `region` what they do and where in the model that came from.
void annotate(std::span<Step> steps, const Graph& region, std::string_view tactic,
              double microseconds);

}  // namespace cupola
