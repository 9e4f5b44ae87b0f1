#include "runtime/comm/Parts.h"

#include "runtime/Error.h"

#include <c10/util/StringUtil.h>

namespace hp {
namespace {

void copyBetween(const at::Tensor &source, const Placement &from, const at::Tensor &result,
                 const Placement &to, const Coordinates &at) {
  requireLocalTensor(source, from.localShape(at), source.scalar_type());
  requireLocalTensor(result, to.localShape(at), source.scalar_type());
  Overlap(partAt(from, at), partAt(to, at))
      .copy(memoryOf(source), memoryOf(result), source.element_size());
}

} // namespace

void extractPart(const at::Tensor &whole, const Placement &placement, const Coordinates &at,
                 const at::Tensor &local) {
  copyBetween(whole, Placement(placement.shape()), local, placement, at);
}

void insertPart(const at::Tensor &local, const Placement &placement, const Coordinates &at,
                const at::Tensor &whole) {
  copyBetween(local, placement, whole, Placement(placement.shape()), at);
}

void requireLocalTensor(const at::Tensor &tensor, const Shape &shape, c10::ScalarType dtype) {
  if (tensor.sizes() != c10::IntArrayRef(shape) || tensor.scalar_type() != dtype ||
      !tensor.is_cpu())
    throw Error(c10::str("a placement calls for a ", dtype, " tensor of shape ",
                         c10::IntArrayRef(shape), " on the CPU, but it got a ",
                         tensor.scalar_type(), " tensor of shape ", tensor.sizes(), " on ",
                         tensor.device()));
}

StridedMemory memoryOf(const at::Tensor &tensor) {
  return {static_cast<std::byte *>(tensor.data_ptr()),
          {tensor.strides().data(), tensor.strides().size()}};
}

at::Tensor asPlainMemory(const at::Tensor &tensor) {
  return tensor.cpu().resolve_conj().resolve_neg().contiguous();
}

} // namespace hp
