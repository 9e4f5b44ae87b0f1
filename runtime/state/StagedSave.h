// Replaces the weights in a folder so that, at every moment, it holds the old ones or the new ones.
//
// All files are first written under hidden names. Then one rename or removal changes what readers
// see. New shards may need the names of the old, so the first index to appear names the hidden
// files. The shards then get their proper names as hard links, and a second index names those.

#pragma once

#include "runtime/io/File.h"
#include "runtime/state/WeightFolder.h"

#include <set>

namespace hp {

class StagedSave {
public:
  /// One atomic change to the folder.
  struct Change {
    enum Kind : uint8_t { Remove, Rename, Link } kind;
    std::string name;
    /// For a rename or a link.
    std::string newName{};
  };

  /// Makes the folder, waits for any other save into it, and removes what a killed one has left.
  explicit StagedSave(std::filesystem::path path);
  StagedSave(const StagedSave &) = delete;
  StagedSave &operator=(const StagedSave &) = delete;
  ~StagedSave();

  /// Where to write the file that is to become `name`: model.safetensors, or a shard.
  std::filesystem::path pathFor(const std::string &name) const;
  /// Only for shards.
  void addIndex(const WeightIndex &index, int64_t totalBytes);
  /// Adds the config and the tokenizer of `source`. Returns the names of such files in the folder
  /// that `source` lacks, and which stay.
  std::vector<std::string> addModelFiles(const std::filesystem::path &source);

  /// What `commit` applies, in order. Stopping after any of them does no harm.
  std::vector<Change> changes() const;
  void apply(const Change &change) const;
  void commit() const;

private:
  void write(const std::string &name, const std::string &text) const;
  /// Spares those that the folder's index names.
  void removeHiddenFiles() const;

  std::filesystem::path folder;
  /// Of the folder, which it keeps locked.
  Descriptor handle;
  /// What this save's hidden names start with.
  std::string prefix;
  std::set<std::string> shards, modelFiles;
};

} // namespace hp
