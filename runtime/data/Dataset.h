// Training data: a safetensors file with one tensor per input, and samples along dimension 0.

#pragma once

#include "runtime/executor/InputSource.h"
#include "runtime/io/Safetensors.h"
#include "runtime/plan/LoadedPlan.h"

namespace hp {

/// Step k takes the k-th batch of an endless sequence of epochs, so a batch may span two of them.
/// Which rows those are depends on the seed and on nothing of the mesh.
class Dataset final : public InputSource {
public:
  /// Throws one hp::Error that lists the plan's inputs that are missing or do not fit. With a
  /// `shuffleSeed`, each epoch has an order of its own.
  Dataset(const std::filesystem::path &path, const LoadedPlan &plan,
          std::optional<int64_t> shuffleSeed);

  void read(size_t input, int64_t step, const Placement &placement, const Coordinates &at,
            void *into) const override;

  /// In the file.
  int64_t samples() const { return sampleCount; }
  int64_t batchSamples() const { return batchSize; }
  /// The elements of the first integer input of shape [batch, sequence]; 0 if there is none.
  int64_t batchTokens() const;
  /// The file's tensors that the plan does not take.
  const std::vector<std::string> &unusedNames() const { return unused; }

private:
  struct Column {
    /// One global batch.
    TensorInfo batch;
    StoredTensor stored;
  };

  void countSamples(const std::filesystem::path &path);
  /// The file's sample that comes `position` samples after the start of training.
  int64_t sampleAt(int64_t position) const;

  /// In the order of the plan's inputs.
  std::vector<Column> columns;
  std::vector<std::string> unused;
  std::optional<int64_t> seed;
  int64_t sampleCount = 0;
  int64_t batchSize = 0;
};

} // namespace hp
