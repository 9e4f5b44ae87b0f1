// How one weight is initialised: steps that each overwrite or change some of its elements.
//
//     [{"op": "normal", "args": [0, 0.02], "stream": "embed.weight"},
//      {"op": "fill", "args": [0], "region": {"first": 96, "counts": [48], "strides": [1]}}]
//
// An element depends only on the seed and on its own index, so any part can be made alone.

#pragma once

#include "kernels/Philox.h"
#include "runtime/io/Safetensors.h"

#include <nlohmann/json_fwd.hpp>

#include <optional>

namespace hp {

class Recipe {
public:
  /// `values` has the tensors that steps may copy. Throws hp::Error with a clause that says what is
  /// wrong with `entries`, or one of nlohmann's exceptions for a missing or mistyped entry.
  Recipe(const nlohmann::json &entries, const TensorInfo &weight, const StoredTensors &values,
         uint64_t seed);

  /// Writes `count` elements from the row-major index `first` on, in the weight's dtype.
  void make(int64_t first, int64_t count, std::byte *into) const;

  /// The row-major indices first + sum(i[k] * strides[k]), for all i[k] < counts[k]. Each stride
  /// exceeds all that the later ones can add.
  struct Region {
    int64_t first = 0, last = 0, elements = 1;
    std::vector<int64_t> counts, strides;

    /// How many of its indices lie below `index`, if that is one of them.
    std::optional<int64_t> positionOf(int64_t index) const;
  };

  enum class Op : uint8_t { Fill, Uniform, Normal, Values, Add, Mul, Clamp, Erfinv, Log, Exp };

  struct Step {
    Op op = Op::Fill;
    std::array<double, 2> args{};
    Region region;
    /// For a random op.
    kernels::RandomStream stream{};
    /// For Values: one element for each of the region's.
    StoredTensor values;
  };

private:
  c10::ScalarType dtype;
  int64_t elements;
  std::vector<Step> steps;
};

} // namespace hp
