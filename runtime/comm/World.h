// All ranks of a job, as one of them sees them.

#pragma once

#include "runtime/comm/Communicator.h"

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>

namespace c10d {
class Store;
} // namespace c10d

namespace hp {

class Backend;

/// Owns this rank's communicators. For use by one thread at a time.
class World {
public:
  /// Meets the other ranks through `store`, which may be null in a world of one. `timeout` bounds
  /// every wait. `allLocal` says that all ranks share this machine, and keeps them off the network.
  /// The ranks compute on `device`; a GPU has been claimed by this thread.
  World(Mesh mesh, int64_t rank, const c10::intrusive_ptr<c10d::Store> &store,
        std::chrono::milliseconds timeout, bool allLocal, c10::Device device = c10::kCPU);
  /// A world of one rank. `mesh` may still have a time axis.
  explicit World(Mesh mesh, c10::Device device = c10::kCPU);
  /// Never waits long for the others, so end with `barrier` when all has gone well.
  ~World();
  World(const World &) = delete;
  World &operator=(const World &) = delete;

  const Mesh &mesh() const { return grid; }
  int64_t rank() const { return self; }
  c10::Device device() const { return place; }
  int64_t size() const { return grid.worldSize(); }
  /// On the spatial axes.
  const Coordinates &coordinates() const { return position; }

  /// The ranks that differ from this one only along the spatial `axes`, in their row-major order.
  /// The first use waits for the other members, so all ranks must first ask in the same order.
  Communicator &group(const std::vector<Axis> &axes);
  /// The group of all ranks, in order.
  Communicator &everyone();
  /// Returns once all ranks have called it.
  void barrier();
  /// On CPUs, data moves only inside calls to this library, so call this between computations.
  /// It costs next to nothing when nothing is under way.
  void progress();

private:
  Mesh grid;
  int64_t self = 0;
  Coordinates position;
  c10::Device place;
  /// Null in a world of one. It outlives the groups.
  std::unique_ptr<Backend> backend;
  /// By their members.
  std::map<std::vector<int64_t>, std::unique_ptr<Communicator>> groups;
  Communicator *all = nullptr;
};

} // namespace hp
