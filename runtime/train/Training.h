// A training job from its options to its outputs.

#pragma once

#include "runtime/train/Options.h"

namespace hp {

/// Runs all ranks on this machine, or one if torchrun or Slurm started this process. It takes over
/// the process's signals, threads and heap, so it is for main() to call. Throws hp::Error.
void runTraining(const TrainingOptions &options);

} // namespace hp
