// A copy of the state that one rank answers for, which can be written while training goes on.

#pragma once

#include "runtime/checkpoint/Manifest.h"
#include "runtime/memory/Pages.h"
#include "runtime/state/State.h"

#include <future>

namespace hp::checkpoint {

class Snapshot {
public:
  /// Over all ranks, each element of `state` is in one snapshot.
  Snapshot(std::vector<StateTensor> state, int64_t rank);

  /// Copies the state, and writes the copy into `folder` on a thread of its own. The result comes
  /// once the file is on the disk, and must be waited for before the next call.
  std::future<RankFile> write(const std::filesystem::path &folder) const;

private:
  /// In the file's order.
  std::vector<StateTensor> tensors;
  RankFile record;
  size_t headerBytes = 0;
  /// The whole file. The thread shares it, so that a failing rank need not wait for the disk.
  std::shared_ptr<Pages> image;
};

} // namespace hp::checkpoint
