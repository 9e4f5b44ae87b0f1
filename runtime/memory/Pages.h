// Memory straight from the kernel, and the process's use of it.

#pragma once

#include <cstddef>
#include <cstdint>

namespace hp {

/// Zeroed memory, on huge pages where the kernel has them. A page costs nothing until it is
/// touched.
class Pages {
public:
  /// Throws hp::Error if the address space has no such room.
  explicit Pages(size_t bytes);
  Pages(const Pages &) = delete;
  Pages &operator=(const Pages &) = delete;
  ~Pages();

  std::byte *data() const { return start; }
  size_t size() const { return length; }
  bool contains(const void *address) const;
  /// Takes all page faults now, so that no step does. Call it while the memory is still zero.
  void prefault();

private:
  void *mapping = nullptr;
  std::byte *start = nullptr;
  size_t length = 0;
};

/// Stops malloc from returning memory to the kernel, which would fault it in again in each step.
/// It affects the whole process.
void retainFreedMemory();
/// The most memory that this process has had resident.
int64_t peakResidentBytes();
int64_t physicalMemoryBytes();

} // namespace hp
