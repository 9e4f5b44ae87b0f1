// The hyperplan.* ops, which plans call through libtorch's dispatcher. Registration.cpp has their
// schemas.
//
// Each has a form that returns new tensors, and an `Out` form that fills tensors of the right
// shapes and dtypes. Any tensor may have any strides, or no elements. A wrong one throws a
// c10::Error that names it. float32 takes the vectorised kernels of cpu/, which give the same bits
// for any number of threads. Other dtypes take a reference, which defines the op and computes in at
// least float32. Statistics that are saved for the backward have that wider dtype.

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace hp::kernels {

using at::Tensor;
using TwoTensors = std::tuple<Tensor, Tensor>;
using TwoOutputs = std::tuple<Tensor &, Tensor &>;

/// softmax(scale * query key' + mask) value, and the logsumexp [B, H, S] of the scores.
///
/// `query` is [B, H, S, D]. `key` and `value` are [B, K, T, D], and each of their heads serves H /
/// K neighbouring query heads. `mask` broadcasts to [B, H, S, T]. If `causal`, query i sees keys 0
/// to i. A query that sees no key gets zeros. New results lie in memory with positions outside
/// heads.
TwoTensors attention(const Tensor &query, const Tensor &key, const Tensor &value,
                     const std::optional<Tensor> &mask, bool causal, double scale);
TwoOutputs attentionOut(const Tensor &query, const Tensor &key, const Tensor &value,
                        const std::optional<Tensor> &mask, bool causal, double scale,
                        Tensor &output, Tensor &logSumExp);
std::tuple<Tensor, Tensor, Tensor> attentionBackward(const Tensor &grad, const Tensor &query,
                                                     const Tensor &key, const Tensor &value,
                                                     const Tensor &output, const Tensor &logSumExp,
                                                     const std::optional<Tensor> &mask, bool causal,
                                                     double scale);
std::tuple<Tensor &, Tensor &, Tensor &>
attentionBackwardOut(const Tensor &grad, const Tensor &query, const Tensor &key,
                     const Tensor &value, const Tensor &output, const Tensor &logSumExp,
                     const std::optional<Tensor> &mask, bool causal, double scale,
                     Tensor &gradQuery, Tensor &gradKey, Tensor &gradValue);

/// The loss and the logsumexp of each row of `logits` [N, V]. An ignored row has a loss and a
/// gradient of exactly zero, whatever it or `grad` holds. `gradLogits` may be `logits`.
TwoTensors crossEntropy(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex);
TwoOutputs crossEntropyOut(const Tensor &logits, const Tensor &labels, int64_t ignoreIndex,
                           Tensor &losses, Tensor &logSumExp);
Tensor crossEntropyBackward(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                            const Tensor &labels, int64_t ignoreIndex);
Tensor &crossEntropyBackwardOut(const Tensor &grad, const Tensor &logits, const Tensor &logSumExp,
                                const Tensor &labels, int64_t ignoreIndex, Tensor &gradLogits);

/// self * rstd * weight, and rstd = 1 / sqrt(mean(self^2) + eps), over the last dimension.
/// `output` may be `self`, and `gradSelf` may be `grad` or `self`.
TwoTensors rmsNorm(const Tensor &self, const Tensor &weight, double eps);
TwoOutputs rmsNormOut(const Tensor &self, const Tensor &weight, double eps, Tensor &output,
                      Tensor &rstd);
TwoTensors rmsNormBackward(const Tensor &grad, const Tensor &self, const Tensor &weight,
                           const Tensor &rstd);
TwoOutputs rmsNormBackwardOut(const Tensor &grad, const Tensor &self, const Tensor &weight,
                              const Tensor &rstd, Tensor &gradSelf, Tensor &gradWeight);

/// A part of a float32 tensor of `globalShape` that holds the values of a RandomStream in row-major
/// order. `positions[d]` lists the part's indices along dimension d. `seed` is (seed, step).
Tensor uniform(at::TensorList positions, at::IntArrayRef globalShape, const Tensor &seed,
               int64_t stream);
Tensor &uniformOut(at::TensorList positions, at::IntArrayRef globalShape, const Tensor &seed,
                   int64_t stream, Tensor &out);

/// self * (uniform >= p) / (1 - p). It is its own backward. `out` may be `self`.
Tensor dropout(const Tensor &self, at::TensorList positions, at::IntArrayRef globalShape, double p,
               const Tensor &seed, int64_t stream);
Tensor &dropoutOut(const Tensor &self, at::TensorList positions, at::IntArrayRef globalShape,
                   double p, const Tensor &seed, int64_t stream, Tensor &out);

} // namespace hp::kernels
