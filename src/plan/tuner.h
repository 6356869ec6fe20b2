#pragma once

// Ranks the ways to run each region, taken alone.

#include <cmath>

#include "plan/batch.h"

namespace cupola {

/// The search for the best way to run a region, which may stand at many sites.
struct Search {
  Region region;
  int span = 1;
  /// The winner first. Empty only if `span` > 1 and nothing takes those regions together.
  std::vector<Candidate> ranking = {};
  /// By estimate. They are kept, since a library takes long to make its own.
  std::optional<std::vector<Candidate>> proposals = {};
  double share = 1;         ///< Roughly how much of a call its sites take.
  double limit = INFINITY;  ///< Proposals with a higher estimate are not worth compiling.
  bool is_bridge = false;   ///< Whether its proposals are those of Tactic::bridge alone.
};

/// Ranks some searches at one level. Their kernels compile in the background from its construction
/// on, and each batch is timed as its kernels arrive.
class Round {
 public:
  /// Fills in each ranking from the cache, or else by the cost model.
  Round(const std::vector<Search*>& searches, const PlanOptions& options, Compiler& compiler);

  /// Replaces the cost model's rankings with timed ones, where the device can time them.
  void finish();

 private:
  struct Pending {
    Search* search;
    Batch batch;
  };

  std::optional<Pending> open(Search& search);

  const PlanOptions& options_;
  Compiler& compiler_;
  std::vector<Pending> pending_;
};

/// Ranks searches by the cost model, where a Round may later time them. It asks no library for its
/// proposals, which takes long.
void estimate(const std::vector<Search*>& searches, const PlanOptions& options);

/// Ranks the bridges for a search by their estimates. `before` has ranked its first region, and
/// `after` those from the third on.
void estimate_bridges(Search& search, const Search& before, const Search& after,
                      const PlanOptions& options);

/// Starts compiling most of what a later Round of these estimated searches will time, so that the
/// compiler has work while that waits for the libraries.
void prefetch(const std::vector<Search*>& searches, const PlanOptions& options, Compiler& compiler);

/// All that a timing depends on besides its `subject`.
std::string tuning_key(std::string_view subject, const PlanOptions& options);

}  // namespace cupola
