#include "runtime/dtensor/Autograd.h"

#include <torch/csrc/autograd/custom_function.h>

namespace hp::dtensor {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A context holds only IValues, of which a capsule can carry anything.
struct SavedMap : torch::CustomClassHolder {
  explicit SavedMap(TensorMap map) : map(std::move(map)) {}
  TensorMap map;
};

struct DTensorOp : torch::autograd::Function<DTensorOp> {
  static constexpr const char *kBackward = "backward";

  static at::Tensor forward(AutogradContext *context, const at::Tensor &input,
                            const TensorMap *forwardMap, TensorMap *backwardMap) {
    context->saved_data[kBackward] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedMap>(std::move(*backwardMap)));
    return (*forwardMap)(input);
  }

  static variable_list backward(AutogradContext *context, const variable_list &gradients) {
    auto saved = context->saved_data[kBackward].toCapsule();
    return {static_cast<SavedMap &>(*saved).map(gradients.front()), {}, {}};
  }
};

} // namespace

at::Tensor applyWithGradient(const at::Tensor &input, const TensorMap &forward,
                             TensorMap backward) {
  return DTensorOp::apply(input, &forward, &backward);
}

} // namespace hp::dtensor
