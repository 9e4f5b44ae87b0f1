#include "runtime/memory/Pages.h"

#include "runtime/Text.h"
#include "runtime/io/File.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <limits>

namespace hp {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

} // namespace

Pages::Pages(size_t bytes) : length(bytes) {
  mapping = ::mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED)
    throwSystemError("reserve " + formatBytes(static_cast<double>(bytes)) + " of memory");
  start = static_cast<std::byte *>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) % kHugePage);
  // Only advice: small pages work too.
  ::madvise(start, length, MADV_HUGEPAGE);
}

Pages::~Pages() { ::munmap(mapping, length + kHugePage); }

bool Pages::contains(const void *address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start) < length;
}

void Pages::prefault() {
  auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  volatile std::byte *bytes = start;
  for (size_t offset = 0; offset < length; offset += page)
    bytes[offset] = std::byte{0};
}

void retainFreedMemory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
}

int64_t peakResidentBytes() {
  // Not getrusage: its maximum survives exec, and so may be that of whoever started us.
  std::ifstream status("/proc/self/status");
  constexpr std::string_view kKey = "VmHWM:";
  for (std::string line; std::getline(status, line);)
    if (line.starts_with(kKey))
      return std::stoll(line.substr(kKey.size())) * 1024;
  return 0;
}

int64_t physicalMemoryBytes() { return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE); }

} // namespace hp
