// The memory of the emulated devices.
//
// It is mapped twice. The addresses that programs see fault when they are touched, as a GPU's do.
// The emulator does its work through the other mapping.

#pragma once

#include <cstddef>
#include <optional>

namespace hp::emulator {

class Stream;

/// Gives null if the device is full. The memory holds NaN, or whatever was there before.
void *allocateOnDevice(size_t bytes, Stream &stream);
/// As in libtorch's cache, the next allocation on the same stream may get the block at once.
void freeOnDevice(void *data);
/// Keeps the block around `data` from being used again, as recordStream does for a while.
void shareBetweenStreams(const void *data);

struct Usage {
  size_t allocated = 0, mostAllocated = 0, reserved = 0;
};
Usage usageOf(int device);

/// The device, if all of the range lies in one live block.
std::optional<int> deviceOf(const void *data, size_t bytes = 1);
/// Where the emulator finds the bytes at a device's address.
std::byte *behind(const void *data);
/// Whether the addresses that programs see work. They must while a kernel's own source runs.
void exposeDeviceMemory(bool exposed);

void *allocatePinned(size_t bytes);
void freePinned(void *data);
bool isPinned(const void *data);

} // namespace hp::emulator
