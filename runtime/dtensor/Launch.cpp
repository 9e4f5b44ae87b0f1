#include "runtime/dtensor/Launch.h"

#include "runtime/Error.h"
#include "runtime/comm/World.h"
#include "runtime/executor/BoundCall.h"
#include "runtime/launch/Cores.h"
#include "runtime/launch/Membership.h"
#include "runtime/launch/Vigil.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <cstdio>
#include <format>
#include <iostream>

namespace hp::dtensor {
namespace {

/// Ranks end without running exit handlers, and a fork would repeat what is still buffered.
void flushOutput() {
  std::cout.flush();
  std::fflush(nullptr);
}

c10::Device claimDevice(c10::DeviceType type, const Seat &seat) {
  if (type == c10::kCPU)
    return type;
  // A launcher may show each rank only its own GPU, as srun --gpus-per-task does.
  bool seesOnlyOwn = !seat.launcher.empty() && countGpus() == 1;
  // Slurm's nodes may hold different numbers of tasks, so its local size is only an estimate.
  const int64_t needed = seat.launcher == "Slurm" ? seat.localRank + 1 : seat.localSize;
  requireGpus(seesOnlyOwn ? 1 : needed);
  return claimGpu(seesOnlyOwn ? 0 : seat.localRank);
}

} // namespace

void runRank(const Mesh &mesh, const RankBody &body, const LaunchOptions &options, const Seat &seat,
             const Abort &abort) {
  // Outside the try block, so that the connections are still open when a failure is reported.
  Membership membership(seat, options.timeout);
  std::optional<Vigil> vigil;
  std::shared_ptr<World> world;
  try {
    if (mesh.worldSize() != seat.worldSize)
      throw Error(std::format("the mesh {} has {} ranks, but {} started {}; start as many",
                              mesh.str(), mesh.worldSize(), seat.launcher, seat.worldSize));
    const CoreShare share = claimCores(seat, options.threads);
    if (options.device == c10::kCPU)
      pinThreads(share);
    vigil.emplace(seat, options.timeout, abort);
    c10::Device device = claimDevice(options.device, seat);
    c10::intrusive_ptr<c10d::Store> store;
    if (seat.worldSize > 1) {
      Terms terms = options.terms;
      terms.emplace("the mesh", mesh.str());
      const JobStore round = membership.join(terms, abort);
      vigil->attend(round);
      store = round.handle();
    }
    world =
        std::make_shared<World>(mesh, seat.rank, store, options.timeout, seat.allLocal(), device);
    body(DeviceMesh(world));
    flushOutput();
    membership.expectEnd();
    world->barrier();
  } catch (const std::exception &failure) {
    flushOutput();
    const std::string cause = vigil ? vigil->explain(causeOf(failure)) : causeOf(failure);
    membership.leave(cause);
    abort(cause);
  }
}

void launch(const Mesh &mesh, const RankBody &body, const LaunchOptions &options) {
  if (std::optional<std::string> flaw = hp::Placement::check({}, mesh.axes))
    throw Error(std::format("{} is not a mesh: {}", mesh.str(), *flaw));
  RankMain rankMain = [&](const Seat &seat, const Abort &abort) {
    runRank(mesh, body, options, seat, abort);
  };
  if (std::optional<Seat> seat = assignedSeat())
    return runAssignedRank(*seat, rankMain);
  flushOutput();
  launchLocalRanks(mesh.worldSize(), options.timeout, rankMain);
}

} // namespace hp::dtensor
