#include "runtime/checkpoint/Reader.h"

#include "runtime/checkpoint/Folder.h"

#include <algorithm>
#include <format>
#include <utility>

namespace hp::checkpoint {

WholeTensor describeWhole(const TensorInfo &tensor) {
  return {std::string(c10::getDtypeNames(tensor.dtype).first), tensor.shape};
}

Reader::Reader(std::filesystem::path path)
    : folder(std::move(path)), contents(Manifest::read(folder / kManifestFile)) {}

void Reader::verify(const RankFile &file) const {
  const std::filesystem::path path = folder / file.name;
  InputFile input(path);
  if (std::cmp_not_equal(input.size(), file.bytes))
    throw Error(std::format("{} has {} bytes, but was written with {}", path.string(), input.size(),
                            file.bytes));
  std::vector<std::byte> block(size_t{1} << 20);
  uint32_t checksum = 0;
  for (uint64_t offset = 0; offset < input.size(); offset += block.size()) {
    size_t bytes = std::min<uint64_t>(block.size(), input.size() - offset);
    input.read(offset, block.data(), bytes);
    checksum = checksumOf({block.data(), bytes}, checksum);
  }
  if (checksum != file.checksum)
    throw Error(std::format("{} does not match its checksum", path.string()));

  const StoredTensors stored = openSafetensors(path);
  for (const auto &[name, part] : file.parts) {
    auto found = stored.find(name);
    if (found == stored.end() ||
        describeWhole(found->second) !=
            WholeTensor{contents.tensors.at(name).dtype, {part.elements()}})
      throw Error(
          std::format("{} lacks the part of '{}' that the manifest gives it", path.string(), name));
  }
}

const StoredTensor &Reader::open(const RankFile &file, const std::string &name) {
  // Few ranks may read what thousands wrote, and a process can have only so many files open.
  constexpr size_t kMostOpen = 256;
  if (!opened.contains(file.name)) {
    if (opened.size() == kMostOpen)
      opened.clear();
    opened.emplace(file.name, openSafetensors(folder / file.name));
  }
  return opened.at(file.name).at(name);
}

void Reader::load(const StateTensor &tensor) {
  struct Source : Stretch {
    const RankFile *file;
  };
  std::vector<Source> sources;
  for (const RankFile &file : contents.files) {
    auto part = file.parts.find(tensor.name);
    if (part == file.parts.end())
      continue;
    int64_t local = 0;
    for (const Runs &runs : part->second.runs)
      for (int64_t i = 0; i < runs.count; ++i, local += runs.length)
        sources.push_back({{runs.start + i * runs.stride, local, runs.length}, &file});
  }
  std::ranges::sort(sources, {}, &Source::whole);
  // The manifest's lengths add up to the tensor, so it is covered unless they overlap.
  auto overlaps = [](const Source &a, const Source &b) { return a.whole + a.length > b.whole; };
  if (std::ranges::adjacent_find(sources, overlaps) != sources.end())
    throw Error(std::format("{} is corrupt: parts of '{}' overlap; remove that checkpoint",
                            (folder / kManifestFile).string(), tensor.name));

  tensor.fill([&](int64_t first, int64_t count, std::byte *into) {
    auto source = std::ranges::upper_bound(sources, first, {}, &Source::whole) - 1;
    for (const int64_t end = first + count; first < end; ++source) {
      const int64_t now = std::min(end, source->whole + source->length) - first;
      open(*source->file, tensor.name)
          .read(source->local + first - source->whole, now, tensor.dtype, into);
      first += now;
      into += now * c10::elementSize(tensor.dtype);
    }
  });
}

} // namespace hp::checkpoint
