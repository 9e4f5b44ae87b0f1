// Gives a function of one tensor a backward pass in libtorch's autograd.

#pragma once

#include <functional>

namespace at {
class Tensor;
} // namespace at

namespace hp::dtensor {

using TensorMap = std::function<at::Tensor(const at::Tensor &)>;

/// `forward(input)`, which autograd does not look into. `backward` takes the result's gradient to
/// the input's; if it is differentiable, so is the gradient.
at::Tensor applyWithGradient(const at::Tensor &input, const TensorMap &forward, TensorMap backward);

} // namespace hp::dtensor
