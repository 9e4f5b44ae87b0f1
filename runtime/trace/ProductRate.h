// How fast a device multiplies matrices at its best.

#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace hp {

/// In floating-point operations a second: the best of a few large square products, on all of this
/// rank's threads.
double measureProductRate(c10::Device device, c10::ScalarType dtype);

} // namespace hp
