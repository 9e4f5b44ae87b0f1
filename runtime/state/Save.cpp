#include "runtime/state/Save.h"

#include "runtime/Text.h"
#include "runtime/state/StagedSave.h"
#include "runtime/state/Weights.h"

#include <algorithm>
#include <format>
#include <iostream>
#include <optional>

namespace fs = std::filesystem;

namespace hp {
namespace {

/// At least one.
std::vector<std::vector<StateTensor>> divideIntoFiles(std::vector<StateTensor> weights,
                                                      int64_t mostBytes) {
  // The plan's own order is that of its buckets and stages.
  std::ranges::sort(weights, {}, &StateTensor::name);
  std::vector<std::vector<StateTensor>> files(1);
  int64_t bytes = 0;
  for (StateTensor &weight : weights) {
    if (!files.back().empty() && bytes + weight.bytes() > mostBytes) {
      files.emplace_back();
      bytes = 0;
    }
    bytes += weight.bytes();
    files.back().push_back(std::move(weight));
  }
  return files;
}

} // namespace

void saveFolder(std::vector<StateTensor> weights, const dtensor::DeviceMesh &mesh,
                const fs::path &folder, const SaveOptions &options) {
  std::optional<StagedSave> staged;
  if (mesh.grid().rankAt(mesh.coordinates()) == 0)
    staged.emplace(folder);

  const auto files = divideIntoFiles(std::move(weights), options.shardBytes);
  WeightIndex index;
  int64_t totalBytes = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name = files.size() == 1 ? kWeightsFile : shardFileName(i + 1, files.size());
    saveWhole(files[i], mesh, staged ? staged->pathFor(name) : fs::path());
    for (const StateTensor &weight : files[i]) {
      index.emplace(weight.name, name);
      totalBytes += weight.bytes();
    }
  }

  if (staged) {
    if (files.size() > 1)
      staged->addIndex(index, totalBytes);
    const std::vector<std::string> others = staged->addModelFiles(options.modelFilesFrom);
    staged->commit();
    staged.reset();
    if (!others.empty())
      std::cerr << std::format("warning: {} also holds {}, which this save has not written; remove "
                               "what belongs to another model\n",
                               folder.string(), formatList(others));
  }
  mesh.barrier();
}

} // namespace hp
