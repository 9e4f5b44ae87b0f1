// What a job says about its generated kernels. Both functions are collective, and one rank speaks.

#pragma once

#include "runtime/dtensor/Model.h"
#include "runtime/train/Job.h"

namespace hp {

/// Before the first step: that some cannot run, and why.
void noteFallbacks(const Job &job, const dtensor::Model &model);
/// After the last: how much --check-kernels has checked.
void noteChecks(const Job &job, const dtensor::Model &model);

} // namespace hp
