#pragma once

#include "ir/graph.h"
#include "runtime/plan.h"

namespace cupola {

/// That of a generic step, which runs `graph`.
Note note_of(const Graph& graph, std::string_view tactic);

/// Says where in the model a graph's work came from.
void note_origins(Note& note, const Graph& graph);

/// Says of the steps that run `region` what they do and where in the model that came from.
void annotate(std::span<Step> steps, const Graph& region, std::string_view tactic,
              double microseconds);

}  // namespace cupola
