#include "runtime/checkpoint/Folder.h"

#include "runtime/Error.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <format>
#include <fstream>
#include <iostream>
#include <thread>

namespace fs = std::filesystem;

namespace hp::checkpoint {
namespace {

constexpr std::string_view kStepPrefix = "step-";

/// The kernel drops the lock when its holder dies, so a killed job leaves none behind.
Descriptor takeLock(const fs::path &root) {
  using namespace std::chrono_literals;
  const fs::path path = root / "lock";
  Descriptor lock(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666));
  if (!lock)
    throwSystemError("write " + path.string());
  // The ranks of a job that was killed a moment ago may still be on their way out.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) {
      std::cerr << std::format("warning: the file system of {} has no locks, so nothing keeps a "
                               "second job out of it\n",
                               root.string());
      break;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      std::string holder;
      std::getline(std::ifstream(path), holder);
      throw Error(std::format("another job ({}) is using {}; end it, or choose another folder for "
                              "--checkpoint",
                              holder, root.string()));
    }
    std::this_thread::sleep_for(10ms);
  }
  // Only for that message, so a full disk may prevent it.
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string holder = std::format("process {} on {}\n", ::getpid(), host.data());
  std::ignore = ::pwrite(lock.get(), holder.data(), holder.size(), 0);
  return lock;
}

} // namespace

fs::path folderOfStep(const fs::path &root, int64_t step) {
  return root / std::format("{}{:08}", kStepPrefix, step);
}

std::string fileOfRank(int64_t rank) { return std::format("rank-{:05}.safetensors", rank); }

void syncFolder(const fs::path &folder) {
  Descriptor handle(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems have no such call, and no need of it.
  if (!handle || (::fsync(handle.get()) != 0 && errno != EINVAL))
    throwSystemError("write " + folder.string());
}

Folder::Folder(fs::path path) : root(std::move(path)) {
  std::error_code failure;
  fs::create_directories(root, failure);
  if (failure)
    throw Error(std::format("cannot write {}: {}", root.string(), failure.message()));
  lock = takeLock(root);
}

std::vector<int64_t> Folder::listSteps(bool committed) const {
  std::vector<int64_t> steps;
  for (const fs::directory_entry &entry : fs::directory_iterator(root)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    if (name.starts_with(kStepPrefix))
      std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
    if (step > 0 && name == folderOfStep(root, step).filename() && entry.is_directory() &&
        fs::exists(entry.path() / kManifestFile) == committed)
      steps.push_back(step);
  }
  std::ranges::sort(steps, std::greater());
  return steps;
}

void Folder::commit(int64_t step, const std::string &manifest) const {
  AtomicFile file(folderOfStep(root, step) / kManifestFile);
  file.write(manifest.data(), manifest.size());
  file.commit();
  syncFolder(folderOfStep(root, step));
  syncFolder(root);
}

// What cannot be deleted only takes room, and is no reason to end a job.
void Folder::remove(int64_t step) const {
  const fs::path folder = folderOfStep(root, step);
  std::error_code ignored;
  // A link leads to a checkpoint that is not this folder's to delete.
  if (!fs::is_symlink(folder, ignored)) {
    fs::remove(folder / kManifestFile, ignored);
    std::vector<fs::path> files(fs::directory_iterator(folder, ignored), {});
    for (const fs::path &file : files)
      for (const char *glob : {"rank-*.safetensors", ".rank-*.safetensors.*", ".manifest.json.*"})
        if (::fnmatch(glob, file.filename().c_str(), 0) == 0)
          fs::remove(file, ignored);
  }
  fs::remove(folder, ignored);
}

fs::path Folder::setAside(int64_t step) const {
  const fs::path folder = folderOfStep(root, step);
  fs::path aside = folder.string() + ".damaged";
  for (int number = 2; fs::exists(aside); ++number)
    aside = std::format("{}.damaged-{}", folder.string(), number);
  if (::rename(folder.c_str(), aside.c_str()) != 0)
    throwSystemError("rename " + folder.string());
  return aside;
}

} // namespace hp::checkpoint
