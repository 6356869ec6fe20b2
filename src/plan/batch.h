#pragma once

// Checks and times one region's candidates on the device.

#include "plan/candidate.h"
#include "plan/compiler.h"

namespace cupola {

/// A challenger must be faster than this share of the incumbent's time to replace it.
constexpr double kNoise = 0.98;

struct Batch {
  struct Built {
    Candidate candidate;
    Fragment fragment;
  };

  /// Builds the candidates, which are in the cost model's order, and a reference for them.
  Batch(const Region& subject, const std::vector<Candidate>& candidates,
        const PlanOptions& options);

  /// Those of the reference and of the candidates.
  [[nodiscard]] Sources sources() const;

  const Region& region;
  Fragment reference;
  std::vector<Built> built;
};

/// Over how many copies of its weights a region's runs must rotate for each to find them cold, as
/// it does in a call of a model that outgrows the cache. It is 1 unless reading them is most of
/// the region's work, as in a matrix-vector product.
int copies_to_stay_cold(const Region& region, const PlanOptions& options);

/// The candidates that run and whose numbers are right, with their times: the winner first. Throws
/// DeviceError if one faults, which leaves the device unusable.
std::vector<Candidate> time_batch(const Batch& batch, const PlanOptions& options,
                                  Compiler& compiler, const std::function<void()>& tick);

}  // namespace cupola
