// The GPU under test. CudaEmulated.cpp defines these for emulated ones, and CudaHardware.cpp for a
// real one.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace hp::kernels::mhc::cuda {

std::vector<std::string> gpuNames();
/// Makes that GPU the current one, or says why it cannot.
std::string selectGpu(const std::string &name);

/// Aligned to 256 bytes.
char *allocateOnGpu(size_t bytes);
void freeOnGpu(char *memory);
/// In either direction, after all earlier kernels.
void copyBytes(void *to, const void *from, size_t bytes);

} // namespace hp::kernels::mhc::cuda
