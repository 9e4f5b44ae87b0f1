// Reads a committed checkpoint, whatever mesh wrote it.

#pragma once

#include "runtime/checkpoint/Manifest.h"
#include "runtime/state/State.h"

namespace hp::checkpoint {

WholeTensor describeWhole(const TensorInfo &tensor);

class Reader {
public:
  /// Reads the manifest in `path`. Like all that follows, it throws an hp::Error that names the
  /// file at fault.
  explicit Reader(std::filesystem::path path);

  const Manifest &manifest() const { return contents; }
  /// Reads all of one of the manifest's files, to see that it is as the manifest says.
  void verify(const RankFile &file) const;
  /// Reads this rank's part of a tensor that the manifest has, with that dtype and shape.
  void load(const StateTensor &tensor);

private:
  const StoredTensor &open(const RankFile &file, const std::string &name);

  std::filesystem::path folder;
  Manifest contents;
  /// Some of the files, by name.
  std::map<std::string, StoredTensors> opened;
};

} // namespace hp::checkpoint
