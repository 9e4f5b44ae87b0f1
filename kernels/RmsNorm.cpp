#include "kernels/Gpu.h"
#include "kernels/Operands.h"
#include "kernels/Ops.h"
#include "kernels/cpu/Kernels.h"

namespace hp::kernels {
namespace {

constexpr OperandCheck kNorm{"hyperplan.rms_norm"}, kNormBackward{"hyperplan.rms_norm_backward"};

/// Returns the shape of the statistics: one for each row.
at::IntArrayRef checkInputs(const OperandCheck &check, const Tensor &self, const Tensor &weight) {
  check.isFloating("self", self);
  TORCH_CHECK(self.dim() > 0, check.op, ": 'self' is a scalar, but needs a dimension to normalise");
  check.is("weight", weight, {self.size(-1)}, self.scalar_type());
  return self.sizes().slice(0, self.dim() - 1);
}

void referenceNorm(const Tensor &self, const Tensor &weight, double eps, Tensor &output,
                   Tensor &rstd) {
  Tensor x = widened(self);
  rstd.copy_(x.square().mean(-1).add(eps).rsqrt());
  output.copy_(x.mul(rstd.unsqueeze(-1)).mul(weight));
}

void referenceNormBackward(const Tensor &grad, const Tensor &self, const Tensor &weight,
                           const Tensor &rstd, Tensor &gradSelf, Tensor &gradWeight) {
  Tensor normal = widened(self).mul(rstd.unsqueeze(-1));
  Tensor gradNormal = widened(grad).mul(weight);
  Tensor projection = gradNormal.mul(normal).mean(-1, /*keepdim=*/true);
  gradWeight.copy_(normal.mul(grad).reshape({rstd.numel(), weight.numel()}).sum(0));
  gradSelf.copy_(gradNormal.sub(normal.mul(projection)).mul(rstd.unsqueeze(-1)));
}

void vectorNorm(const Tensor &self, const Tensor &weight, double eps, Tensor &output,
                Tensor &rstd) {
  int64_t width = weight.numel();
  DenseInput x(self), gain(weight);
  DenseOutput result(output), factors(rstd);
  forEachInParallel(rstd.numel(), width, [&](int64_t row) {
    factors.data()[row] = cpu::rmsNorm(x.data() + row * width, gain.data(), float(eps), width,
                                       result.data() + row * width);
  });
  result.finish();
  factors.finish();
}

void vectorNormBackward(const Tensor &grad, const Tensor &self, const Tensor &weight,
                        const Tensor &rstd, Tensor &gradSelf, Tensor &gradWeight) {
  // Each block of rows sums the weight's gradient by itself, so threads do not affect the order.
  constexpr int64_t kBlock = 64;
  int64_t rows = rstd.numel(), width = weight.numel(), blocks = at::divup(rows, kBlock);
  DenseInput g(grad), x(self), gain(weight), factors(rstd);
  DenseOutput result(gradSelf), total(gradWeight);
  Tensor blockSums = weight.new_zeros({blocks, width});
  float *sums = blockSums.mutable_data_ptr<float>();
  forEachInParallel(blocks, kBlock * width, [&](int64_t block) {
    for (int64_t row = block * kBlock; row < std::min(rows, (block + 1) * kBlock); ++row)
      cpu::rmsNormBackward(g.data() + row * width, x.data() + row * width, gain.data(),
                           factors.data()[row], width, result.data() + row * width,
                           sums + block * width);
  });
  std::fill_n(total.data(), width, 0.0F);
  for (int64_t block = 0; block < blocks; ++block)
    cpu::accumulate(sums + block * width, width, total.data());
  result.finish();
  total.finish();
}

void gpuNorm(const Tensor &self, const Tensor &weight, double eps, Tensor &output, Tensor &rstd) {
  DenseInput x(self), gain(weight);
  DenseOutput result(output), factors(rstd);
  cuda::Norm call{rowsOf(x.tensor()), gain.bytes(), float(eps), result.bytes(), factors.data()};
  onGpuOf(self, [&](void *stream) { cuda::run(call, stream); });
  result.finish();
  factors.finish();
}

void gpuNormBackward(const Tensor &grad, const Tensor &self, const Tensor &weight,
                     const Tensor &rstd, Tensor &gradSelf, Tensor &gradWeight) {
  if (weight.numel() > cuda::kWidestNormBackward)
    return referenceNormBackward(grad, self, weight, rstd, gradSelf, gradWeight);
  DenseInput g(grad), x(self), gain(weight), factors(rstd);
  DenseOutput result(gradSelf), total(gradWeight);
  onGpuOf(self, [&](void *stream) {
    cuda::Rows rows = rowsOf(x.tensor());
    Tensor shares = rstd.new_empty({cuda::sharesOfWeightGradient(rows), rows.width});
    cuda::run(cuda::NormBackward{.self = rows,
                                 .grad = g.bytes(),
                                 .weight = gain.bytes(),
                                 .rstd = factors.data(),
                                 .gradSelf = result.bytes(),
                                 .gradWeight = total.bytes(),
                                 .shares = shares.mutable_data_ptr<float>()},
              stream);
  });
  result.finish();
  total.finish();
}

} // namespace

TwoOutputs rmsNormOut(const Tensor &self, const Tensor &weight, double eps, Tensor &output,
                      Tensor &rstd) {
  kNorm.is("rstd", rstd, checkInputs(kNorm, self, weight), wideType(self));
  kNorm.isLike("output", output, self);
  kNorm.shareDevice({self, weight, output, rstd});
  auto *kernel = kernelFor(self, vectorNorm, gpuNorm, referenceNorm);
  kernel(self, weight, eps, output, rstd);
  return {output, rstd};
}

TwoOutputs rmsNormBackwardOut(const Tensor &grad, const Tensor &self, const Tensor &weight,
                              const Tensor &rstd, Tensor &gradSelf, Tensor &gradWeight) {
  kNormBackward.is("rstd", rstd, checkInputs(kNormBackward, self, weight), wideType(self));
  kNormBackward.isLike("grad", grad, self);
  kNormBackward.isLike("grad_self", gradSelf, self);
  kNormBackward.isLike("grad_weight", gradWeight, weight);
  kNormBackward.shareDevice({self, grad, weight, rstd, gradSelf, gradWeight});
  auto *kernel = kernelFor(self, vectorNormBackward, gpuNormBackward, referenceNormBackward);
  kernel(grad, self, weight, rstd, gradSelf, gradWeight);
  return {gradSelf, gradWeight};
}

TwoTensors rmsNorm(const Tensor &self, const Tensor &weight, double eps) {
  Tensor output = self.new_empty(self.sizes());
  Tensor rstd = self.new_empty(checkInputs(kNorm, self, weight), wideType(self));
  return rmsNormOut(self, weight, eps, output, rstd);
}

TwoTensors rmsNormBackward(const Tensor &grad, const Tensor &self, const Tensor &weight,
                           const Tensor &rstd) {
  Tensor gradSelf = self.new_empty(self.sizes()), gradWeight = weight.new_empty(weight.sizes());
  return rmsNormBackwardOut(grad, self, weight, rstd, gradSelf, gradWeight);
}

} // namespace hp::kernels
