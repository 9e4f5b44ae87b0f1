// The shared library that hyperplan.mhc loads. The ops have a namespace of their own here, because
// Python defines the hyperplan.* ones, with their derivatives, whether or not this is built.

#include "kernels/mhc/Ops.h"

#include <torch/library.h>

TORCH_LIBRARY(hyperplan_kernels, library) { hp::kernels::mhc::defineOps(library); }
