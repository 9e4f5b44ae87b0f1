// Initial weights that each rank draws for itself, as the model's own code would have.

#pragma once

#include "runtime/state/Recipe.h"
#include "runtime/state/WeightSource.h"

namespace hp {

class RandomWeights : public WeightSource {
public:
  /// `folder` is from hp-export --no-weights. Throws one hp::Error that lists the plan's weights
  /// that it has no recipe for.
  RandomWeights(const std::filesystem::path &folder, const LoadedPlan &plan, uint64_t seed);

  /// The whole weights are the same on every mesh.
  void load(const std::vector<StateTensor> &weights) const override;

private:
  struct Entry {
    TensorInfo weight;
    Recipe recipe;
  };
  /// By the weights' first names.
  std::map<std::string, Entry> entries;
};

} // namespace hp
