#include "runtime/data/Dataset.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/data/Shuffle.h"
#include "runtime/state/Shard.h"

#include <algorithm>
#include <format>
#include <numeric>

namespace hp {
namespace {

bool fits(const StoredTensor &stored, const TensorInfo &batch) {
  return !batch.shape.empty() && stored.shape.size() == batch.shape.size() &&
         std::equal(batch.shape.begin() + 1, batch.shape.end(), stored.shape.begin() + 1) &&
         stored.convertsTo(batch.dtype);
}

} // namespace

Dataset::Dataset(const std::filesystem::path &path, const LoadedPlan &plan,
                 std::optional<int64_t> shuffleSeed)
    : seed(shuffleSeed) {
  StoredTensors file = openSafetensors(path);
  std::vector<std::string> flaws;
  for (const auto &input : plan.tables().inputs) {
    TensorInfo batch{input->name, toScalarType(input->dtype), input->shape};
    auto entry = file.extract(input->name);
    if (!entry)
      flaws.push_back(std::format("'{}' is missing; a batch of it is {}", batch.name, batch.str()));
    else if (!fits(entry.mapped(), batch))
      flaws.push_back(std::format("'{}' is {}, but a batch of it is {}", batch.name,
                                  entry.mapped().str(), batch.str()));
    else
      columns.push_back({batch, std::move(entry.mapped())});
  }
  for (const auto &[name, tensor] : file)
    unused.push_back(name);
  if (!flaws.empty()) {
    if (!unused.empty())
      flaws.push_back(std::format("(it also holds '{}')", formatList(unused, "', '")));
    throw Error(
        std::format("the data in {} does not fit the plan:\n  {}\n"
                    "each input needs a tensor that differs from a batch only in its number "
                    "of rows",
                    path.string(), formatList(flaws, "\n  ")));
  }
  countSamples(path);
}

// A sample may have several rows of one input, such as two images.
void Dataset::countSamples(const std::filesystem::path &path) {
  for (const Column &column : columns)
    batchSize = std::gcd(batchSize, column.batch.shape[0]);
  std::vector<std::string> counts;
  bool agree = true;
  for (const Column &column : columns) {
    if (column.batch.shape[0] == 0)
      continue;
    int64_t rows = column.stored.shape[0], rowsPerSample = column.batch.shape[0] / batchSize;
    if (counts.empty())
      sampleCount = rows / rowsPerSample;
    agree = agree && rows != 0 && rows % rowsPerSample == 0 && rows / rowsPerSample == sampleCount;
    counts.push_back(std::format("'{}' is {}, and a batch of it is {}", column.batch.name,
                                 column.stored.str(), column.batch.str()));
  }
  if (!agree)
    throw Error(std::format("the inputs in {} must have the same number of samples, at least one:"
                            "\n  {}",
                            path.string(), formatList(counts, "\n  ")));
}

int64_t Dataset::batchTokens() const {
  for (const Column &column : columns)
    if (column.batch.shape.size() == 2 && c10::isIntegralType(column.batch.dtype, false))
      return column.batch.elements();
  return 0;
}

int64_t Dataset::sampleAt(int64_t position) const {
  int64_t index = position % sampleCount;
  return seed ? shuffledIndex(index, sampleCount, *seed, position / sampleCount) : index;
}

void Dataset::read(size_t input, int64_t step, const Placement &placement, const Coordinates &at,
                   void *into) const {
  const Column &column = columns[input];
  forEachStretch(placement, at, {0, placement.localElements(at)}, [&](Stretch part) {
    int64_t sampleElements = column.batch.elements() / batchSize;
    while (part.length > 0) {
      int64_t sample = sampleAt((step - 1) * batchSize + part.whole / sampleElements);
      int64_t within = part.whole % sampleElements;
      int64_t adjacent = seed ? 1 : sampleCount - sample;
      int64_t now = std::min(part.length, adjacent * sampleElements - within);
      column.stored.read(sample * sampleElements + within, now, column.batch.dtype,
                         static_cast<std::byte *>(into) +
                             part.local * c10::elementSize(column.batch.dtype));
      part = {part.whole + now, part.local + now, part.length - now};
    }
  });
}

} // namespace hp
