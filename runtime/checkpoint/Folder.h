// The folder of a job's checkpoints, with one folder in it for each. Only one rank may change it.

#pragma once

#include "runtime/io/File.h"

#include <vector>

namespace hp::checkpoint {

inline constexpr const char *kManifestFile = "manifest.json";

std::filesystem::path folderOfStep(const std::filesystem::path &root, int64_t step);
std::string fileOfRank(int64_t rank);
/// Puts the names in a folder on the disk, as fsync does a file's contents.
void syncFolder(const std::filesystem::path &folder);

class Folder {
public:
  /// Makes it, and keeps other jobs out for as long as this process lives. Throws hp::Error, naming
  /// the other, if one is in it.
  explicit Folder(std::filesystem::path path);

  /// Those that have a manifest, and those that do not. The newest come first.
  std::vector<int64_t> committedSteps() const { return listSteps(true); }
  std::vector<int64_t> tornSteps() const { return listSteps(false); }

  /// Makes a checkpoint count, once all of its other files are on the disk.
  void commit(int64_t step, const std::string &manifest) const;
  /// Deletes only files that a checkpoint has, the manifest first.
  void remove(int64_t step) const;
  /// Renames it, so that no job loads, replaces or deletes it. Gives the new name.
  std::filesystem::path setAside(int64_t step) const;

private:
  std::vector<int64_t> listSteps(bool committed) const;

  std::filesystem::path root;
  Descriptor lock;
};

} // namespace hp::checkpoint
