// A scatter as a generated kernel with a thread for each update or run of them, unless one of the
// forms in forms.h suits it.

#include "plan/scatter.h"

#include "cuda/backend.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/scatter/forms.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::scatter)) return {};
  return {{Json::object(), 2 * kLaunchMicroseconds + roofline(problem)}};
}

void build(const Problem& problem, const Json& /*config*/, Emitter& emitter) {
  const Value scatter = problem.region.anchors()[0];
  const bool is_ordered = emitter.graph()[scatter].integer("ordered") != 0;
  if (!is_ordered && try_in_lines(scatter, problem, emitter)) return;
  copy_base(scatter, backend(), problem, emitter);
  if (is_ordered) {
    apply_in_order(scatter, problem, emitter);
  } else if (!try_tally(scatter, problem, emitter)) {
    apply_updates(backend(), problem, emitter);
  }
}

}  // namespace

const Tactic kScatter{"scatter", propose, build};

}  // namespace cupola::cuda
