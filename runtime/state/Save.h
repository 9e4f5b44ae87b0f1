// Writes weights as a folder that hp-run and from_pretrained open.

#pragma once

#include "runtime/state/State.h"
#include "runtime/state/WeightFolder.h"

namespace hp {

struct SaveOptions {
  /// More bytes of tensors than this go into several files. No tensor is ever split.
  int64_t shardBytes = kDefaultShardBytes;
  /// A folder whose config and tokenizer are to be copied.
  std::filesystem::path modelFilesFrom{};
};

/// The first member writes `weights` whole, in place of any that `folder` holds. If it fails or is
/// killed, the folder has all of the old ones or all of the new. The files do not depend on the
/// mesh. Collective. No rank holds more than a few MiB beyond its own shards.
void saveFolder(std::vector<StateTensor> weights, const dtensor::DeviceMesh &mesh,
                const std::filesystem::path &folder, const SaveOptions &options);

} // namespace hp
