// The loss of a whole data set, by a plan of `hp-export --eval`.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"
#include "runtime/train/Job.h"

namespace hp {

bool evaluates(const LoadedPlan &plan);

/// Throws hp::Error if the flags are for the other kind of plan.
void checkPurpose(const TrainingOptions &options, const LoadedPlan &plan);

/// Collective. The first rank reports the result.
void evaluate(const Job &job, const dtensor::DeviceMesh &mesh);

} // namespace hp
