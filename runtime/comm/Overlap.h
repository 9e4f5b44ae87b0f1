// The elements of a tensor that two of its parts share, and how to copy them from one to the other.

#pragma once

#include "ir/placement/Placement.h"

#include <span>

namespace hp {

/// Memory laid out as a tensor. The strides count elements.
struct StridedMemory {
  std::byte *data = nullptr;
  std::span<const int64_t> strides;
};

/// What one position holds under a placement: the runs of each dimension.
using Part = std::vector<std::vector<Run>>;
Part partAt(const Placement &placement, const Coordinates &at);
Shape rowMajorStrides(const Shape &shape);

class Overlap {
public:
  Overlap(const Part &source, const Part &result);

  const Shape &shape() const { return sizes; }
  int64_t elements() const;
  /// The same elements, to be copied from the source into a tensor of just `shape()`.
  Overlap packing() const;
  /// The same elements, to be copied from a tensor of just `shape()` into the result.
  Overlap unpacking() const;

  /// On the CPU. Allocates nothing.
  void copy(StridedMemory source, StridedMemory result, int64_t elementBytes) const;

  /// Elements that one strided tensor describes on each side. The offsets count elements.
  struct Box {
    Shape shape;
    int64_t sourceOffset = 0, resultOffset = 0;
    Shape sourceStrides, resultStrides;
  };
  /// The same elements in few boxes, for a device on which each copy is a kernel.
  std::vector<Box> boxes(std::span<const int64_t> sourceStrides,
                         std::span<const int64_t> resultStrides) const;

private:
  /// Indices that are consecutive in both local tensors, and where they start in each.
  struct Span {
    int64_t source = 0;
    int64_t result = 0;
    int64_t length = 0;
  };
  class Copy;

  static void append(std::vector<Span> &spans, Span span);
  Overlap compacted(int64_t Span::*side) const;

  std::vector<std::vector<Span>> dims;
  Shape sizes;
};

} // namespace hp
