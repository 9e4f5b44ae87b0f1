// This rank's NCCL communicators: making them, giving them work, and ending or aborting them.

#pragma once

#include "runtime/comm/Backend.h"
#include "runtime/comm/NcclWatchdog.h"

#include <nccl.h>

#include <atomic>
#include <deque>
#include <future>

namespace hp {

/// A NCCL communicator, and the stream that runs its operations one after another.
struct NcclLane {
  ncclComm_t communicator = nullptr;
  c10::Stream stream;
};

/// Its failures throw hp::Error, after aborting all lanes.
class NcclContext final : public Backend {
public:
  /// Waits for all ranks, and splits their communicator along each axis of `mesh`.
  NcclContext(Rendezvous all, const Mesh &mesh, c10::Device gpu, bool allLocal);
  ~NcclContext() override;

  std::unique_ptr<Communicator> join(const std::vector<int64_t> &members) override;
  /// The GPU needs no help, so this only throws if the watchdog has found trouble.
  void progress() override;

  c10::Device device() const { return gpu; }
  /// A new lane, for which all `members` ask.
  NcclLane &connect(Rendezvous members);

  /// One NCCL call, or one group of them.
  using Call = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;
  /// Puts `call` on the lane, after the work that `stream` has so far.
  std::shared_ptr<const NcclOperation> launch(const NcclLane &lane, c10::Stream stream,
                                              std::string description, const Call &call);
  /// Blocks the host until the operation has ended well.
  void await(const NcclOperation &operation);

private:
  NcclLane &addLane();
  NcclLane &split(const NcclLane &whole, int64_t colour, int64_t key, const std::string &what);
  void shutDown();

  /// Makes a call on `lane`, and polls until NCCL has dealt with it. `what` names it in errors.
  void complete(const NcclLane &lane, const std::string &what,
                const std::function<ncclResult_t()> &call);
  /// Polls until `state` is other than ncclInProgress.
  void poll(const std::string &what, const std::function<ncclResult_t()> &state);
  ncclResult_t exclusively(const std::function<ncclResult_t()> &call);
  /// For any thread. Only the first cause counts.
  void abortAll(const std::string &cause);
  [[noreturn]] void fail(const std::string &cause);

  Rendezvous everyone;
  c10::Device gpu;
  /// Those that all ranks have made together, by their members.
  std::map<std::vector<int64_t>, NcclLane *> alongAxes;

  /// Guards the lanes, and every call to NCCL.
  std::timed_mutex mutex;
  std::deque<NcclLane> lanes;
  std::atomic<bool> isAborting = false;
  /// The cause, once the abort has ended.
  std::promise<std::string> aborted;
  std::shared_future<std::string> failure = aborted.get_future();
  std::optional<NcclWatchdog> watchdog;
};

} // namespace hp
