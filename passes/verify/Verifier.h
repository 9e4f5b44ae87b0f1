// Proves a plan free of deadlocks and of races, from the plan alone. Plain C++.
//
// It simulates one step under NCCL's rules. There is a group for each set of ranks and a link for
// each ordered pair, and both match their operations by order alone. A wait blocks its rank until
// all other ends have started the matching operation, so nothing counts on buffering. It proves:
//
//   the step ends, with nothing left in flight
//   every message reaches its own consumer, and the members of a collective agree on what it is
//   nothing writes a source, or touches a destination or scratch memory, while it is in flight
//   a frame's contents last until their last reader, and overwrite nothing that is still needed
//
// NCCL also wants all ranks to launch the operations of different communicators in one order, and
// a link's first use or an allocation may block the host. So a CUDA plan must end even if each
// start blocks until its other ends have reached theirs. A rank's transfers to itself are exempt.

#pragma once

#include "runtime/plan/Schema.h"

#include <optional>
#include <string>

namespace hp {

enum class Simulated : uint8_t {
  /// The ranks of a stage run one program and meet only their own counterparts in other stages, so
  /// they can go in lockstep. The one with the largest shards stands for all, whatever their
  /// number.
  Representatives,
  /// To cross-check that, on small meshes.
  AllRanks,
};

/// Nothing if the plan is sound, or else a message for the user, which may have several lines.
std::optional<std::string> findFault(const plan::PlanT &plan,
                                     Simulated ranks = Simulated::Representatives);

} // namespace hp
