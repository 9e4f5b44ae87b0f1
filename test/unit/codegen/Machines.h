// Runs generated code in this process.

#pragma once

#include "passes/fusion/Kernel.h"

#include <functional>
#include <memory>

namespace hp::fusion {

/// Memory that ends at a page which cannot be read or written.
std::shared_ptr<char> guardedMemory(size_t bytes);

using Run = std::function<void(std::vector<void *> pointers)>;

/// The CPU's code. It is called with ranges of three items, the last range first.
Run onCpu(const Kernel &kernel);

/// The GPU's code, compiled for this processor instead. Each thread of a block is a coroutine, and
/// shuffles and barriers are calls that switch between them.
Run onEmulatedGpu(const Kernel &kernel);

} // namespace hp::fusion
