#include "runtime/launch/Cores.h"

#include <ATen/Parallel.h>

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <format>
#include <fstream>
#include <thread>
#include <utility>

namespace hp {
namespace {

int topologyOf(int core, const char *file) {
  int number = 0;
  std::ifstream(std::format("/sys/devices/system/cpu/cpu{}/topology/{}", core, file)) >> number;
  return number;
}

/// Sockets and hyper-threads are kept together, so that a rank's share has its own caches.
std::vector<int> allowedCores() {
  cpu_set_t mask;
  if (::sched_getaffinity(0, sizeof mask, &mask) != 0)
    return {};
  std::vector<std::tuple<int, int, int>> places;
  for (int core = 0; core < CPU_SETSIZE; ++core)
    if (CPU_ISSET(core, &mask))
      places.emplace_back(topologyOf(core, "physical_package_id"), topologyOf(core, "core_id"),
                          core);
  std::ranges::sort(places);
  std::vector<int> cores(places.size());
  std::ranges::transform(places, cores.begin(), [](const auto &place) { return get<2>(place); });
  return cores;
}

/// A container may see all cores, and have the time of only a few.
int quotaOf(int cores) {
  int64_t time = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> time >> period && period > 0)
    return static_cast<int>(std::min<int64_t>(cores, (time + period - 1) / period));
  return cores;
}

/// If this fails, it merely runs unpinned.
void pinThisThread(const std::vector<int> &cores) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int core : cores)
    CPU_SET(core, &mask);
  ::sched_setaffinity(0, sizeof mask, &mask);
}

} // namespace

CoreShare shareOfCores(const std::vector<int> &cores, int quota, const Seat &seat,
                       std::optional<int> threads) {
  int64_t share = quota / (seat.isBound ? 1 : seat.localSize);
  CoreShare result{threads.value_or(static_cast<int>(std::max<int64_t>(share, 1))), {}};
  // Under a quota, other containers use the same cores, and only the kernel knows which are free.
  if (!seat.isBound && result.threads <= share && std::cmp_equal(quota, cores.size()))
    result.cores.assign(cores.begin() + seat.localRank * share,
                        cores.begin() + (seat.localRank + 1) * share);
  return result;
}

CoreShare claimCores(const Seat &seat, std::optional<int> threads) {
  std::vector<int> cores = allowedCores();
  size_t count = cores.empty() ? std::thread::hardware_concurrency() : cores.size();
  CoreShare share = shareOfCores(cores, quotaOf(static_cast<int>(count)), seat, threads);
  if (!share.cores.empty())
    pinThisThread(share.cores);
  at::set_num_threads(share.threads);
  // LLVM's OpenMP has now left a marker in /dev/shm, which only its exit handler would remove, and
  // ranks end without running that.
  ::shm_unlink(std::format("/__KMP_REGISTERED_LIB_{}_{}", ::getpid(), ::getuid()).c_str());
  return share;
}

void pinThreads(const CoreShare &share) {
  // With cores to spare, several jobs would all choose the same ones.
  if (share.threads != std::ssize(share.cores))
    return;
  at::parallel_for(0, share.threads, 1, [&](int64_t, int64_t) {
    if (const int thread = at::get_thread_num(); thread != 0)
      pinThisThread({share.cores[thread]});
  });
}

} // namespace hp
