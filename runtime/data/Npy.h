// NumPy's .npy format: a magic string, a version, a Python dict as the header, then one array.

#pragma once

#include "runtime/io/Safetensors.h"

namespace hp {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

/// Reads and checks the header alone. Throws hp::Error, naming the file, unless it holds a whole
/// array of little-endian numbers in row-major order.
StoredTensor openNpy(const std::shared_ptr<const InputFile> &file);

} // namespace hp
