// What the optimizer step needs: the update and the gradient's norm.
//
// Both divide their work among libtorch's threads, and give the same bits for any thread count.

#pragma once

#include <cstdint>

namespace at {
class Tensor;
} // namespace at

namespace hp::kernels {

/// The defaults are those of torch.optim.AdamW.
struct AdamWOptions {
  double learningRate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weightDecay = 1e-2;
  /// Counts from 1.
  int64_t step = 1;
  /// Multiplies the gradient as it is read, so that clipping needs no pass of its own.
  double gradientScale = 1;
};

/// One step of torch.optim.AdamW, in one pass over memory. Updates the weights and the moments in
/// place, and leaves the gradient as it is. The four tensors are contiguous, with one
/// floating-point dtype and one number of elements, which may be zero. Throws c10::Error otherwise.
void adamW(const at::Tensor &weights, const at::Tensor &gradient, const at::Tensor &firstMoment,
           const at::Tensor &secondMoment, const AdamWOptions &options);

/// The sum of the squares of a contiguous floating-point tensor, accumulated in double.
double squaredNorm(const at::Tensor &values);

} // namespace hp::kernels
