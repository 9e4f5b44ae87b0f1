// Arithmetic on the strides of one local tensor.

#pragma once

#include "ir/placement/Placement.h"

namespace hp {

/// Dimensions, from the outermost in memory to the innermost.
using Order = std::vector<int64_t>;

Order rowMajorOrder(size_t rank);

struct Strided {
  Shape shape, strides;

  static Strided dense(const Shape &shape, const Order &order);

  /// Whether both put each element in the same place. The stride of a size of 1 does not matter.
  bool matches(const Strided &other) const;
  bool isRowMajor() const;
  bool isBroadcast() const;
  /// Dimensions of size 1 keep their row-major positions.
  Order order() const;
  /// The same memory under another shape; nothing if that takes a copy.
  std::optional<Strided> reshaped(const Shape &to) const;
};

} // namespace hp
