// What libtorch_cuda gives c10: devices, streams, events, and device and pinned memory.

#pragma once

#include <c10/core/Allocator.h>

namespace hp::emulator {

/// It allocates on the current device, for its current stream.
c10::Allocator &deviceAllocator();

/// Lets the race checker see the project's own ops. Defined in Ops.cpp.
void observeOwnOps();

} // namespace hp::emulator
