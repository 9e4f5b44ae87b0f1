// How the ops check their operands, and hand them to kernels that work on dense rows.

#pragma once

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_assert_async.h>

#include <algorithm>

namespace hp::kernels {

/// Checks whose errors name the op and the operand.
struct OperandCheck {
  const char *op;

  void is(const char *name, const at::Tensor &tensor, at::IntArrayRef shape,
          at::ScalarType dtype) const {
    TORCH_CHECK(tensor.sizes() == shape && tensor.scalar_type() == dtype, op, ": '", name, "' is ",
                tensor.scalar_type(), tensor.sizes(), ", but must be ", dtype, shape);
  }

  void isLike(const char *name, const at::Tensor &tensor, const at::Tensor &model) const {
    is(name, tensor, model.sizes(), model.scalar_type());
  }

  void isFloating(const char *name, const at::Tensor &tensor) const {
    TORCH_CHECK(tensor.is_floating_point(), op, ": '", name, "' is ", tensor.scalar_type(),
                ", but must have a floating-point dtype");
  }

  void hasRank(const char *name, const at::Tensor &tensor, int64_t rank) const {
    TORCH_CHECK(tensor.dim() == rank, op, ": '", name, "' has the shape ", tensor.sizes(),
                ", but must have ", rank, " dimensions");
  }

  /// Undefined tensors do not count. The first must be defined.
  void shareDevice(at::TensorList tensors) const {
    for (const at::Tensor &tensor : tensors)
      TORCH_CHECK(!tensor.defined() || tensor.device() == tensors[0].device(), op,
                  ": one operand is on ", tensors[0].device(), " and another on ", tensor.device(),
                  ", but all must be on one device");
  }

  /// For values that the host cannot read without waiting. Unless all of `condition` is true, the
  /// device prints the message and runs nothing further, and the host's next wait throws.
  template <typename... Words>
  void holdsOnDevice(const at::Tensor &condition, const Words &...words) const {
    at::_assert_async(condition.all(), c10::str(op, ": ", words...));
  }
};

/// The dtype in which ops compute: float32, or float64 for float64.
inline at::ScalarType wideType(const at::Tensor &tensor) {
  return at::toOpMathType(tensor.scalar_type());
}

inline at::Tensor widened(const at::Tensor &tensor) { return tensor.to(wideType(tensor)); }

/// Dense memory with an operand's elements: its own, unless it has other strides.
class DenseInput {
public:
  explicit DenseInput(const at::Tensor &operand) : dense(operand.contiguous()) {}
  template <typename T = float>
  const T *data() const {
    return dense.const_data_ptr<T>();
  }
  /// For any dtype.
  const std::byte *bytes() const { return static_cast<const std::byte *>(dense.const_data_ptr()); }
  const at::Tensor &tensor() const { return dense; }

private:
  at::Tensor dense;
};

/// The same for a result, which has its elements after finish().
class DenseOutput {
public:
  explicit DenseOutput(const at::Tensor &result)
      : result(result), dense(result.is_contiguous() ? result : result.new_empty(result.sizes())) {}
  template <typename T = float>
  T *data() const {
    return dense.mutable_data_ptr<T>();
  }
  std::byte *bytes() const { return static_cast<std::byte *>(dense.mutable_data_ptr()); }
  const at::Tensor &tensor() const { return dense; }

  void finish() const {
    if (!dense.is_same(result))
      result.copy_(dense);
  }

private:
  at::Tensor result, dense;
};

/// How many items of that size are worth a thread.
inline int64_t grainFor(int64_t elementsEach) {
  constexpr int64_t kElementsWorthAThread = 16384;
  return at::divup(kElementsWorthAThread, std::max<int64_t>(elementsEach, 1));
}

/// Calls `body` for each index below `count`, on as many threads as the work deserves.
template <typename Body>
void forEachInParallel(int64_t count, int64_t elementsEach, const Body &body) {
  at::parallel_for(0, count, grainFor(elementsEach), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      body(index);
  });
}

/// Calls `body(first, length)` for each block of `count` elements, in parallel. The blocks are the
/// same for any number of threads.
template <typename Body>
void forEachBlock(int64_t count, int64_t blockSize, const Body &body) {
  forEachInParallel(at::divup(count, blockSize), blockSize, [&](int64_t block) {
    body(block * blockSize, std::min(blockSize, count - block * blockSize));
  });
}

} // namespace hp::kernels
