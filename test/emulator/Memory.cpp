#include "test/emulator/Memory.h"

#include "test/emulator/Settings.h"
#include "test/emulator/Stream.h"

#include <execinfo.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace hp::emulator {
namespace {

constexpr size_t kAlignment = 512;
constexpr int kNanByte = 0xff;

size_t roundUp(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

struct Block {
  size_t bytes = 0;
  Stream *stream = nullptr;
  bool isReusable = true;
};
using Blocks = std::map<const std::byte *, Block>;

/// The block that holds all of the range, or null.
Block *find(Blocks &blocks, const void *data, size_t bytes) {
  const auto *start = static_cast<const std::byte *>(data);
  auto next = blocks.upper_bound(start);
  if (next == blocks.begin())
    return nullptr;
  auto &[base, block] = *--next;
  return static_cast<size_t>(start - base) + bytes <= block.bytes ? &block : nullptr;
}

void reportFault(int number, siginfo_t *fault, void *context);

/// A rank uses one device, so all devices draw on one range.
struct Memory {
  Memory() : usage(settings().devices) {
    int file = ::memfd_create("emulated GPU", MFD_CLOEXEC);
    if (file < 0 || ::ftruncate(file, static_cast<off_t>(size)) != 0)
      fail("cannot make the device's memory");
    auto map = [&](int protection) {
      void *start = ::mmap(nullptr, size, protection, MAP_SHARED | MAP_NORESERVE, file, 0);
      if (start == MAP_FAILED)
        fail("cannot map the device's memory");
      return static_cast<std::byte *>(start);
    };
    seen = map(PROT_NONE);
    hidden = map(PROT_READ | PROT_WRITE);
    ::close(file);
    struct sigaction action{};
    action.sa_sigaction = reportFault;
    action.sa_flags = SA_SIGINFO | SA_RESETHAND;
    ::sigaction(SIGSEGV, &action, nullptr);
  }

  const size_t size = settings().memoryBytes;
  std::byte *seen = nullptr, *hidden = nullptr;

  std::mutex mutex;
  size_t used = 0;
  bool isExposed = false;
  Blocks live, pinned;
  /// By their stream and their rounded size.
  std::map<std::pair<const Stream *, size_t>, std::vector<std::byte *>> cached;
  std::vector<Usage> usage;
};

Memory &memory() {
  static auto *const instance = new Memory;
  return *instance;
}

/// Any other fault happens again when this returns, and then has its usual effect.
void reportFault(int number, siginfo_t *fault, void *context) {
  const auto *address = static_cast<const std::byte *>(fault->si_addr);
  if (address < memory().seen || address >= memory().seen + memory().size)
    return;
  std::array<void *, 16> frames{};
  int depth = ::backtrace(frames.data(), static_cast<int>(frames.size()));
  ::backtrace_symbols_fd(frames.data(), depth, STDERR_FILENO);
  fail("host code touched device memory");
}

} // namespace

void *allocateOnDevice(size_t bytes, Stream &stream) {
  // Work that is still queued may use a block that was freed on this stream.
  bool mayOverwrite = stream.isIdle();
  Memory &all = memory();
  std::scoped_lock lock(all.mutex);
  Usage &usage = all.usage[stream.device()];
  size_t rounded = roundUp(bytes);
  std::byte *data = nullptr;
  if (std::vector<std::byte *> &cached = all.cached[{&stream, rounded}]; !cached.empty()) {
    data = cached.back();
    cached.pop_back();
  } else if (rounded <= all.size - all.used) {
    data = all.seen + all.used;
    all.used += rounded;
    usage.reserved += rounded;
    mayOverwrite = true;
  } else {
    return nullptr;
  }
  if (mayOverwrite)
    std::memset(behind(data), kNanByte, rounded);
  all.live[data] = {bytes, &stream};
  usage.allocated += rounded;
  usage.mostAllocated = std::max(usage.mostAllocated, usage.allocated);
  return data;
}

void freeOnDevice(void *data) {
  Memory &all = memory();
  std::scoped_lock lock(all.mutex);
  auto *start = static_cast<std::byte *>(data);
  Block block = all.live.extract(start).mapped();
  all.usage[block.stream->device()].allocated -= roundUp(block.bytes);
  if (block.isReusable)
    all.cached[{block.stream, roundUp(block.bytes)}].push_back(start);
}

void shareBetweenStreams(const void *data) {
  std::scoped_lock lock(memory().mutex);
  if (Block *block = find(memory().live, data, 1))
    block->isReusable = false;
}

Usage usageOf(int device) {
  std::scoped_lock lock(memory().mutex);
  return memory().usage.at(device);
}

std::optional<int> deviceOf(const void *data, size_t bytes) {
  std::scoped_lock lock(memory().mutex);
  const Block *block = find(memory().live, data, bytes);
  return block ? std::optional(block->stream->device()) : std::nullopt;
}

std::byte *behind(const void *data) {
  return data ? memory().hidden + (static_cast<const std::byte *>(data) - memory().seen) : nullptr;
}

void exposeDeviceMemory(bool exposed) {
  Memory &all = memory();
  std::scoped_lock lock(all.mutex);
  if (all.isExposed != exposed &&
      ::mprotect(all.seen, all.size, exposed ? PROT_READ | PROT_WRITE : PROT_NONE) != 0)
    fail("cannot protect the device's memory");
  all.isExposed = exposed;
}

void *allocatePinned(size_t bytes) {
  auto *data = static_cast<std::byte *>(std::aligned_alloc(kAlignment, roundUp(bytes)));
  if (!data)
    fail("cannot allocate pinned memory");
  std::memset(data, kNanByte, bytes);
  std::scoped_lock lock(memory().mutex);
  memory().pinned[data] = {bytes};
  return data;
}

void freePinned(void *data) {
  std::scoped_lock lock(memory().mutex);
  memory().pinned.erase(static_cast<std::byte *>(data));
  std::free(data);
}

bool isPinned(const void *data) {
  std::scoped_lock lock(memory().mutex);
  return find(memory().pinned, data, 1) != nullptr;
}

} // namespace hp::emulator
