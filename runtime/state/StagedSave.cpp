#include "runtime/state/StagedSave.h"

#include "runtime/Error.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <format>
#include <fstream>

namespace fs = std::filesystem;

namespace hp {
namespace {

constexpr const char *kFirstIndexFile = "first.index.json";
constexpr const char *kSetAsideConfigFile = "config.json.before-interrupted-save";

bool haveSameBytes(const fs::path &a, const fs::path &b) {
  std::ifstream first(a, std::ios::binary), second(b, std::ios::binary);
  using Bytes = std::istreambuf_iterator<char>;
  return first && second && std::equal(Bytes(first), Bytes(), Bytes(second), Bytes());
}

} // namespace

StagedSave::StagedSave(fs::path path) : folder(std::move(path)) {
  std::error_code failure;
  fs::create_directories(folder, failure);
  if (failure)
    throw Error(std::format("cannot write {}: {}", folder.string(), failure.message()));
  handle = Descriptor(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!handle)
    throwSystemError("write " + folder.string());
  // A file system that cannot lock a folder is no reason to lose the weights.
  std::ignore = TEMP_FAILURE_RETRY(::flock(handle.get(), LOCK_EX));
  removeHiddenFiles();
  int number = 0;
  do
    prefix = std::format(".hp-save-{}.", ++number);
  while (!filesIn(folder, {(prefix + "*").c_str()}).empty());
}

StagedSave::~StagedSave() { removeHiddenFiles(); }

void StagedSave::removeHiddenFiles() const {
  try {
    std::error_code ignored;
    // The second glob is for AtomicFile's own temporary names.
    std::vector<fs::path> hidden = filesIn(folder, {".hp-save-*", "..hp-save-*"});
    if (fs::exists(folder / kWeightIndexFile))
      for (const auto &[tensor, file] : readWeightIndex(folder / kWeightIndexFile))
        std::erase(hidden, folder / file);
    for (const fs::path &file : hidden)
      fs::remove(file, ignored);
  } catch (const std::exception &) {
    // Any of them may then be the only copy of the weights. They merely take room.
    return;
  }
}

fs::path StagedSave::pathFor(const std::string &name) const { return folder / (prefix + name); }

void StagedSave::write(const std::string &name, const std::string &text) const {
  AtomicFile file(pathFor(name));
  file.write(text.data(), text.size());
  file.commit();
}

void StagedSave::addIndex(const WeightIndex &index, int64_t totalBytes) {
  WeightIndex first;
  for (const auto &[tensor, file] : index) {
    shards.insert(file);
    first.emplace(tensor, prefix + file);
  }
  write(kFirstIndexFile, formatWeightIndex(first, totalBytes));
  write(kWeightIndexFile, formatWeightIndex(index, totalBytes));
}

std::vector<std::string> StagedSave::addModelFiles(const fs::path &source) {
  const std::vector<fs::path> files = modelFilesIn(source);
  auto isThere = [&](const fs::path &file) {
    return haveSameBytes(file, folder / file.filename());
  };
  if (!std::ranges::all_of(files, isThere))
    for (const fs::path &file : files) {
      copyAtomically(file, pathFor(file.filename()));
      modelFiles.insert(file.filename());
    }
  std::vector<std::string> others;
  for (const fs::path &file : modelFilesIn(folder))
    if (std::ranges::find(files, source / file.filename()) == files.end())
      others.push_back(file.filename());
  return others;
}

std::vector<StagedSave::Change> StagedSave::changes() const {
  std::vector<Change> all;
  auto publish = [&](const std::string &name) {
    all.push_back({Change::Rename, prefix + name, name});
  };

  // No one change can swap the weights, the config and the tokenizer together. While they may be
  // of two models, the folder has no config, so that from_pretrained refuses it.
  const bool hasConfig = modelFiles.contains(kConfigFile);
  if (std::error_code ignored; hasConfig && fs::exists(folder / kConfigFile, ignored))
    all.push_back({Change::Rename, kConfigFile, kSetAsideConfigFile});
  if (shards.empty()) {
    publish(kWeightsFile);
    all.push_back({Change::Remove, kWeightIndexFile});
  } else {
    all.push_back({Change::Rename, prefix + kFirstIndexFile, kWeightIndexFile});
    all.push_back({Change::Remove, kWeightsFile});
  }
  for (const std::string &name : modelFiles)
    if (name != kConfigFile)
      publish(name);
  if (hasConfig) {
    publish(kConfigFile);
    all.push_back({Change::Remove, kSetAsideConfigFile});
  }

  for (const fs::path &file : filesIn(folder, {"*.safetensors"}))
    if (isShardFileName(file.filename()))
      all.push_back({Change::Remove, file.filename()});
  for (const std::string &name : shards)
    all.push_back({Change::Link, prefix + name, name});
  if (!shards.empty())
    publish(kWeightIndexFile);
  return all;
}

void StagedSave::apply(const Change &change) const {
  const fs::path path = folder / change.name, newPath = folder / change.newName;
  switch (change.kind) {
  case Change::Remove:
    if (::unlink(path.c_str()) != 0 && errno != ENOENT)
      throwSystemError("remove " + path.string());
    break;
  case Change::Rename:
    if (::rename(path.c_str(), newPath.c_str()) != 0)
      throwSystemError("write " + newPath.string());
    break;
  case Change::Link:
    // Not every file system has hard links.
    if (::link(path.c_str(), newPath.c_str()) != 0)
      copyAtomically(path, newPath);
    break;
  }
}

void StagedSave::commit() const {
  // After a power cut, too, the disk must show the changes in their order.
  auto sync = [&] {
    if (::fsync(handle.get()) != 0 && errno != EINVAL)
      throwSystemError("write " + folder.string());
  };
  sync();
  for (const Change &change : changes()) {
    apply(change);
    sync();
  }
}

} // namespace hp
