// What one rank of a job does, from its first step to its outputs.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"
#include "runtime/train/Job.h"

namespace hp {

/// Collective. Returns early, with a checkpoint, if any rank is asked to terminate.
void train(Job &job, const dtensor::DeviceMesh &mesh);

} // namespace hp
