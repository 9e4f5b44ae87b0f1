// These rules of NCCL's user guide shape this file:
//
//   A call can only be given up if its communicator is non-blocking. Such a call may return
//   ncclInProgress, and has then to be polled before the communicator or its stream is used again.
//   One thread at a time may call NCCL, and that includes the one that aborts.
//   Communicators may only run side by side if all ranks launch their operations in one order, and
//   NCCL is told to keep it. The compiler proves that a plan has such an order.
//   A split takes all ranks of the parent. So only the axes' communicators are split, at the start.
//   Any other has an id of its own, and concerns nobody but its members.

#include "runtime/comm/NcclContext.h"

#include "runtime/Error.h"
#include "runtime/comm/NcclCommunicator.h"

#include <cstdlib>
#include <format>
#include <iostream>
#include <ranges>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 26, 0),
              "running communicators side by side needs NCCL 2.26 or later; to do without "
              "NCCL, build with -DHP_WITH_NCCL=OFF");

namespace hp {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Past this, an abort is taken to be stuck too.
constexpr auto kAbortTime = 10s;

/// What the user has put in the environment stays.
void chooseNcclSettings(bool allLocal) {
  ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  if (allLocal)
    ::setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
}

ncclResult_t stateOf(const NcclLane &lane) {
  ncclResult_t state = ncclSuccess;
  ncclResult_t status = ncclCommGetAsyncError(lane.communicator, &state);
  return status == ncclSuccess ? state : status;
}

bool isError(ncclResult_t status) { return status != ncclSuccess && status != ncclInProgress; }

std::string describeError(ncclResult_t status) {
  const char *detail = ncclGetLastError(nullptr);
  return std::format("NCCL reports '{}'{}; look for an earlier error on another rank, and set "
                     "NCCL_DEBUG=WARN for details",
                     ncclGetErrorString(status),
                     detail && *detail ? std::format(" ({})", detail) : "");
}

/// Most waits take microseconds. A longer one should leave the core to others.
void pauseSince(Clock::time_point start) {
  if (Clock::now() - start < 2ms)
    std::this_thread::yield();
  else
    std::this_thread::sleep_for(50us);
}

} // namespace

NcclContext::NcclContext(Rendezvous all, const Mesh &mesh, c10::Device gpu, bool allLocal)
    : everyone(std::move(all)), gpu(gpu) {
  chooseNcclSettings(allLocal);
  const int64_t rank = everyone.index();
  NcclLane &whole = connect(everyone);
  alongAxes[everyone.ranks()] = &whole;
  for (const Axis &axis : mesh.axes) {
    if (axis.runsInTime() || axis.size == 1 || axis.size == everyone.size())
      continue;
    std::vector<int64_t> members = mesh.groupOf(rank, {axis});
    alongAxes[members] = &split(whole, members.front(), rank, "forming the groups of " + axis.name);
  }

  auto inspect = [this](const NcclLane &lane) -> std::optional<std::string> {
    // A call that does not return must not keep the watchdog from the deadline.
    std::unique_lock lock(mutex, 10ms);
    ncclResult_t state = lock && !isAborting ? stateOf(lane) : ncclSuccess;
    return isError(state) ? std::optional(describeError(state)) : std::nullopt;
  };
  watchdog.emplace(gpu, everyone.timeout(), inspect,
                   [this](const std::string &cause) { abortAll(cause); });
}

NcclContext::~NcclContext() {
  watchdog.reset();
  try {
    if (std::uncaught_exceptions() == 0)
      shutDown();
    else
      abortAll("this rank has failed");
  } catch (const std::exception &trouble) {
    abortAll(trouble.what());
  }
}

/// Ending a communicator may wait for its other members, and all ranks have made theirs in one
/// order.
void NcclContext::shutDown() {
  for (NcclLane &lane : std::views::reverse(lanes)) {
    complete(lane, "closing a group", [&] { return ncclCommFinalize(lane.communicator); });
    exclusively([&] { return ncclCommDestroy(std::exchange(lane.communicator, nullptr)); });
  }
}

NcclLane &NcclContext::addLane() {
  c10::Stream stream = sideStream(gpu);
  std::scoped_lock lock(mutex);
  return lanes.emplace_back(nullptr, stream);
}

NcclLane &NcclContext::connect(Rendezvous members) {
  const std::string what = "connecting " + members.describe();
  // All members offer an id, though only the first one's counts, so that an absent one is named.
  std::vector<ncclUniqueId> ids(members.size());
  if (members.index() == 0)
    poll(what, [&] { return ncclGetUniqueId(ids.data()); });
  auto *bytes = reinterpret_cast<uint8_t *>(ids.data());
  members.offer({bytes, sizeof(ncclUniqueId)});
  for (; !members.collect(bytes); progress())
    std::this_thread::sleep_for(500us);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  NcclLane &lane = addLane();
  complete(lane, what, [&] {
    return ncclCommInitRankConfig(&lane.communicator, static_cast<int>(members.size()), ids.front(),
                                  static_cast<int>(members.index()), &config);
  });
  return lane;
}

NcclLane &NcclContext::split(const NcclLane &whole, int64_t colour, int64_t key,
                             const std::string &what) {
  NcclLane &lane = addLane();
  // It inherits the parent's settings. A thread of NCCL's writes the handle, at some later time.
  complete(whole, what, [&] {
    return ncclCommSplit(whole.communicator, static_cast<int>(colour), static_cast<int>(key),
                         &lane.communicator, /*config=*/nullptr);
  });
  poll(what,
       [&] { return std::atomic_ref(lane.communicator).load() ? stateOf(lane) : ncclInProgress; });
  return lane;
}

std::unique_ptr<Communicator> NcclContext::join(const std::vector<int64_t> &members) {
  Rendezvous group = everyone.among(members);
  auto made = alongAxes.find(members);
  return std::make_unique<NcclCommunicator>(
      *this, group, made == alongAxes.end() ? connect(group) : *made->second);
}

std::shared_ptr<const NcclOperation> NcclContext::launch(const NcclLane &lane, c10::Stream stream,
                                                         std::string description,
                                                         const Call &call) {
  auto operation = std::make_shared<NcclOperation>();
  operation->lane = &lane;
  operation->description = std::move(description);
  operation->ready.record(stream);
  lane.stream.wait(operation->ready);
  complete(lane, operation->description, [&] {
    return call(lane.communicator, static_cast<cudaStream_t>(lane.stream.native_handle()));
  });
  operation->ended.record(lane.stream);
  if (watchdog)
    watchdog->watch(operation);
  return operation;
}

void NcclContext::await(const NcclOperation &operation) {
  for (Clock::time_point start = Clock::now(); !operation.ended.query(); pauseSince(start))
    progress();
  // Whatever the host reads next may stem from any lane, and the watchdog looks only now and then.
  for (const NcclLane &lane : lanes)
    poll(&lane == operation.lane ? operation.description
                                 : "an operation before " + operation.description,
         [&] { return stateOf(lane); });
}

void NcclContext::complete(const NcclLane &lane, const std::string &what,
                           const std::function<ncclResult_t()> &call) {
  // A split reports success even while it is in progress, so only the state tells.
  bool isMade = false;
  poll(what, [&] {
    const ncclResult_t status = std::exchange(isMade, true) ? ncclSuccess : call();
    return isError(status) ? status : stateOf(lane);
  });
}

void NcclContext::poll(const std::string &what, const std::function<ncclResult_t()> &state) {
  std::optional<Waiting> waiting;
  for (Clock::time_point start = Clock::now();; pauseSince(start)) {
    ncclResult_t status = exclusively(state);
    if (status == ncclSuccess)
      return;
    if (!waiting && Clock::now() - start >= kNoticeableWait)
      waiting.emplace(what, start);
    if (isError(status))
      fail(std::format("{} failed: {}", what, describeError(status)));
    if (Clock::now() - start >= everyone.timeout())
      fail(std::format("{} did not end within {}; {}", what, describeTimeout(everyone.timeout()),
                       kStuckRank));
  }
}

ncclResult_t NcclContext::exclusively(const std::function<ncclResult_t()> &call) {
  std::unique_lock lock(mutex);
  if (!isAborting)
    return call();
  lock.unlock();
  throw Error(failure.get());
}

void NcclContext::progress() {
  if (isAborting)
    throw Error(failure.get());
}

void NcclContext::abortAll(const std::string &cause) {
  if (isAborting.exchange(true))
    return;
  std::future<void> abort = std::async(std::launch::async, [this] {
    claimGpu(gpu.index());
    std::scoped_lock lock(mutex);
    // As a group, or freeing one communicator's memory would wait for another's stuck kernel.
    ncclGroupStart();
    for (NcclLane &lane : lanes)
      if (lane.communicator)
        ncclCommAbort(lane.communicator);
    ncclGroupEnd();
  });
  if (abort.wait_for(kAbortTime) == std::future_status::timeout) {
    // The thread that trains may be blocked for good, so nobody else is left to say why.
    std::cerr << std::format("{}: error: rank {}: {}\n", program_invocation_short_name,
                             everyone.index(), cause);
    std::_Exit(1);
  }
  aborted.set_value(cause);
}

void NcclContext::fail(const std::string &cause) {
  abortAll(cause);
  throw Error(failure.get());
}

std::unique_ptr<Backend> connectThroughNccl(Rendezvous rendezvous, const Mesh &mesh,
                                            c10::Device gpu, bool allLocal) {
  return std::make_unique<NcclContext>(std::move(rendezvous), mesh, gpu, allLocal);
}

} // namespace hp
