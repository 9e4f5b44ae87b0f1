// Where the ranks of a job first meet.

#pragma once

#include "runtime/launch/Seat.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>

namespace hp {

/// What all ranks must have in common, by the names that users know: {"--lr", "0.001"}.
using Terms = std::map<std::string, std::string>;

/// Connects to the job's TCPStore, which rank 0 serves unless the launcher does.
c10::intrusive_ptr<c10d::Store> joinStore(const Seat &seat, std::chrono::milliseconds timeout);

/// Returns once all ranks have come with the same terms. Otherwise it throws an hp::Error that
/// names a rank that differs, or that is absent after the store's timeout.
void agree(c10d::Store &store, const Seat &seat, const Terms &terms);

} // namespace hp
