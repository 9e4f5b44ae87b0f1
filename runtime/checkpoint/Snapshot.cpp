#include "runtime/checkpoint/Snapshot.h"

#include "runtime/checkpoint/Folder.h"

#include <cstring>
#include <thread>

namespace hp::checkpoint {

Snapshot::Snapshot(std::vector<StateTensor> state, int64_t rank) : record{fileOfRank(rank)} {
  sortForAlignment(state);
  std::vector<TensorInfo> stored;
  for (StateTensor &tensor : state) {
    Part part;
    tensor.visitOwnStretches([&](const Stretch &own) { part.append(own.whole, own.length); });
    if (part.runs.empty())
      continue;
    stored.push_back({tensor.name, tensor.dtype, {part.elements()}});
    record.bytes += stored.back().bytes();
    record.parts.emplace(tensor.name, std::move(part));
    tensors.push_back(std::move(tensor));
  }
  const std::string header = safetensorsHeader(stored);
  headerBytes = header.size();
  record.bytes += std::ssize(header);
  image = std::make_shared<Pages>(record.bytes);
  // So that no save takes page faults, and a job that lacks the memory fails at its start.
  image->prefault();
  std::memcpy(image->data(), header.data(), header.size());
}

std::future<RankFile> Snapshot::write(const std::filesystem::path &folder) const {
  std::byte *next = image->data() + headerBytes;
  for (const StateTensor &tensor : tensors)
    tensor.visitOwnBytes([&](int64_t, std::span<const std::byte> bytes) {
      std::memcpy(next, bytes.data(), bytes.size());
      next += bytes.size();
    });

  std::packaged_task<RankFile()> task([folder, file = record, image = image]() mutable {
    file.checksum = checksumOf({image->data(), image->size()});
    AtomicFile output(folder / file.name);
    output.write(image->data(), image->size());
    output.commit();
    syncFolder(folder);
    return file;
  });
  std::future<RankFile> written = task.get_future();
  std::thread(std::move(task)).detach();
  return written;
}

} // namespace hp::checkpoint
