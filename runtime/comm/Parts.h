// Copies between a whole tensor and the part of it that one position on the mesh holds.
//
// Both tensors are on one device, with one dtype and any strides. Partial axes play no role.

#pragma once

#include "runtime/comm/Overlap.h"

#include <ATen/core/Tensor.h>

namespace hp {

/// Fills `local` from `whole`, and reads nothing else of it.
void extractPart(const at::Tensor &whole, const Placement &placement, const Coordinates &at,
                 const at::Tensor &local);
/// Writes `local` to its places in `whole`, and leaves the rest as it is.
void insertPart(const at::Tensor &local, const Placement &placement, const Coordinates &at,
                const at::Tensor &whole);

/// Throws hp::Error unless `tensor` is as described. The copies work on raw memory, and trust it.
void requireLocalTensor(const at::Tensor &tensor, const Shape &shape, c10::ScalarType dtype,
                        c10::Device device);
StridedMemory memoryOf(const at::Tensor &tensor);
/// `tensor` itself if its memory is its elements, row-major and on `device`. Otherwise such a copy.
at::Tensor asPlainMemory(const at::Tensor &tensor, c10::Device device = c10::kCPU);

/// As Overlap::copy, on any device. A GPU does it on its compute stream.
void copyOverlap(const Overlap &overlap, StridedMemory source, StridedMemory result,
                 c10::ScalarType dtype, c10::Device device);
/// Writes one `element`, which lies on the CPU, to the overlap's places in `result`.
void fillOverlap(const Overlap &overlap, std::byte *element, const at::Tensor &result);

} // namespace hp
