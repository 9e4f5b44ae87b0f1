// The safetensors format: the length of a JSON header, the header, then the tensors' bytes.

#pragma once

#include "ir/placement/Placement.h"
#include "runtime/io/File.h"

#include <c10/core/ScalarType.h>

#include <memory>

namespace hp {

struct TensorInfo {
  std::string name;
  c10::ScalarType dtype = c10::kFloat;
  Shape shape;

  int64_t elements() const;
  int64_t bytes() const;
  /// "float32 [8, 16]"
  std::string str() const;
};

/// A tensor in an open file.
struct StoredTensor : TensorInfo {
  std::shared_ptr<const InputFile> file;
  uint64_t offset = 0;

  /// Floats convert to any width, and integers to a wider one.
  bool convertsTo(c10::ScalarType wanted) const;
  /// Reads `count` elements from the row-major index `first` on, as `wanted`.
  void read(int64_t first, int64_t count, c10::ScalarType wanted, void *into) const;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

/// Reads and checks the header alone. Throws hp::Error, naming the file, if it is not sound.
StoredTensors openSafetensors(const std::filesystem::path &path);
/// All that precedes the bytes of `tensors`, which follow in this order without gaps.
std::string safetensorsHeader(const std::vector<TensorInfo> &tensors);

} // namespace hp
