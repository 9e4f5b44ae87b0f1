// Saves a job's state as it goes, and finds where to go on from.
//
// A save has two steps. Each rank copies its shards and writes them in the background. Once all
// have, the first rank commits the checkpoint by writing its manifest, and deletes the oldest.

#pragma once

#include "runtime/checkpoint/Folder.h"
#include "runtime/checkpoint/Snapshot.h"

namespace hp::checkpoint {

struct Options {
  std::filesystem::path folder;
  /// How many to keep.
  int64_t keep = 3;
  /// The job's last. A checkpoint of a later one is refused.
  int64_t lastStep = 0;
  /// The flags that shape the training: {"--lr", "0.001"}. A change gets a note.
  std::map<std::string, std::string> settings;
  /// Those of them that tell jobs apart. A change is refused.
  std::vector<std::string> fixedSettings;
};

/// All but `isWriting` is collective, and throws hp::Error.
class Checkpoints {
public:
  Checkpoints(Options given, std::vector<StateTensor> tensors, dtensor::DeviceMesh ranks);

  /// Loads the newest checkpoint that is whole, if there is one, and reports any newer ones.
  std::optional<Position> resume();

  /// The state may change as soon as this returns. It first finishes any earlier save.
  void begin(const Position &position);
  /// Whether this rank would make `finish` wait.
  bool isWriting() const;
  /// Commits the save that has begun, if there is one.
  void finish();

private:
  /// Says what is damaged, if anything is.
  std::optional<std::string> tryToLoad(int64_t step, Position &position);
  void requireSameModel(const Manifest &saved, const std::string &name) const;
  void compareSettings(const Manifest &saved, const std::string &name) const;
  void commit(const std::vector<std::vector<std::string>> &records);

  Options options;
  std::vector<StateTensor> state;
  dtensor::DeviceMesh mesh;
  /// Only the first rank has it.
  std::optional<Folder> folder;
  Snapshot snapshot;

  /// Of the save that has begun.
  Position saving;
  std::future<RankFile> written;
  std::future<void> pruned;
};

} // namespace hp::checkpoint
