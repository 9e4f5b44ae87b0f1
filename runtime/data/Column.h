// One input's samples in one file, converted and checked as they are read.

#pragma once

#include "runtime/io/Safetensors.h"
#include "runtime/plan/Schema.h"

namespace hp {

/// Integers convert to any width, and so do floats. Neither becomes the other.
bool feeds(const StoredTensor &stored, c10::ScalarType wanted);

struct Column {
  /// One global batch of the input.
  TensorInfo batch;
  std::vector<plan::Vocabulary> vocabularies;
  /// A sample may have several rows, such as two images.
  int64_t rowElements = 0, sampleElements = 0;

  /// Without a file, every element is 1.
  StoredTensor stored;
  /// Sample k starts at the element `first + k * stride` of `stored`.
  int64_t first = 0, stride = 0;
  bool isTokenStream = false;

  /// Whether `read` may refuse an integer.
  bool checksIntegers() const;
  /// Reads `count` elements, from the element `within` of `sample` on, in the batch's dtype. They
  /// may go on into later samples if those follow without a gap. Throws hp::Error, with the file
  /// and the row, for a value that is outside a vocabulary or does not fit the dtype.
  void read(int64_t sample, int64_t within, int64_t count, void *into) const;
};

} // namespace hp
