// The shared library that test_ops_cuda.py loads: the hyperplan.* ops, and as hyperplan_test.* what
// the runtime calls directly.

#include "kernels/FusedAttention.h"
#include "kernels/Optimizer.h"
#include "kernels/Registration.h"

#include <torch/library.h>

namespace hp::kernels {
namespace {

using at::Tensor;

void adamWOp(const Tensor &weights, const Tensor &gradient, const Tensor &first,
             const Tensor &second, int64_t step, const std::optional<Tensor> &norm, double limit) {
  adamW(weights, gradient, first, second, {.learningRate = 0.1, .step = step},
        {norm ? &*norm : nullptr, limit});
}

void squaredNormOp(at::TensorList sources, const Tensor &result) {
  squaredNorm(sources.vec(), result);
}

int64_t attentionBackend(const Tensor &query, const Tensor &key, const std::optional<Tensor> &mask,
                         bool causal, const std::optional<Tensor> &positions) {
  return static_cast<int64_t>(chooseAttention(
      {query, key, key, mask.value_or(Tensor()), causal, 1, positions.value_or(Tensor())}));
}

} // namespace

TORCH_LIBRARY(hyperplan_test, library) {
  library.def("adamw(Tensor(a!) weights, Tensor gradient, Tensor(b!) first, Tensor(c!) second, "
              "int step, Tensor? norm, float limit) -> ()",
              adamWOp);
  library.def("squared_norm(Tensor[] sources, Tensor(a!) result) -> ()", squaredNormOp);
  library.def("attention_backend(Tensor query, Tensor key, Tensor? mask, bool causal, "
              "Tensor? positions) -> int",
              attentionBackend);
  registerOps();
}

} // namespace hp::kernels
