#include "runtime/launch/Termination.h"

#include "runtime/io/File.h"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <new>

namespace hp {
namespace {

std::atomic<bool> *mapSharedFlag() {
  void *page = ::mmap(nullptr, sizeof(std::atomic<bool>), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED)
    throwSystemError("map a page of shared memory");
  return new (page) std::atomic<bool>(false);
}

/// Made before any fork, so that our launcher and its ranks have one between them.
std::atomic<bool> *terminationFlag = mapSharedFlag();
bool defersTermination = false;

} // namespace

void deferTermination() {
  struct sigaction action{};
  action.sa_handler = [](int) { requestTermination(); };
  action.sa_flags = SA_RESTART;
  if (::sigaction(SIGTERM, &action, nullptr) != 0)
    throwSystemError("handle SIGTERM");
  defersTermination = true;
}

bool isTerminationDeferred() { return defersTermination; }
bool terminationRequested() { return *terminationFlag; }
void requestTermination() { *terminationFlag = true; }

} // namespace hp
