#include "runtime/dtensor/Launch.h"

#include "runtime/Error.h"
#include "runtime/comm/World.h"
#include "runtime/executor/BoundCall.h"
#include "runtime/launch/Cores.h"
#include "runtime/launch/Store.h"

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

} // namespace

void runRank(const Mesh &mesh, const RankBody &body, const LaunchOptions &options, const Seat &seat,
             const Abort &abort) {
  // Outside the try block, so that the connections are still open when a failure is reported.
  c10::intrusive_ptr<c10d::Store> store;
  std::shared_ptr<World> world;
  try {
    if (mesh.worldSize() != seat.worldSize)
      throw Error(std::format("the mesh {} has {} ranks, but {} started {}; start as many",
                              mesh.str(), mesh.worldSize(), seat.launcher, seat.worldSize));
    claimCores(seat, options.threads);
    if (seat.worldSize > 1) {
      store = joinStore(seat, options.timeout);
      Terms terms = options.terms;
      terms.emplace("the mesh", mesh.str());
      agree(*store, seat, terms);
    }
    world = std::make_shared<World>(mesh, seat.rank, store, options.timeout, seat.allLocal());
    body(DeviceMesh(world));
    flushOutput();
    world->barrier();
  } catch (const std::exception &failure) {
    flushOutput();
    abort(causeOf(failure));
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
