// Where a step's global batch comes from.

#pragma once

#include "ir/placement/Placement.h"

namespace hp {

class InputSource {
public:
  virtual ~InputSource() = default;

  /// Writes the part that `placement` gives to `at` of the plan's input number `input` in step
  /// `step`, counted from 1. `into` is row-major, in the input's dtype.
  virtual void read(size_t input, int64_t step, const Placement &placement, const Coordinates &at,
                    void *into) const = 0;
};

} // namespace hp
