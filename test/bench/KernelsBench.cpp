// Times each kernel on one thread, beside the ATen op that it replaces.

#include "kernels/Ops.h"
#include "kernels/Optimizer.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/rms_norm.h>
#include <benchmark/benchmark.h>

#include <functional>
#include <string>

namespace hp::kernels {
namespace {

void compare(const std::string &name, const std::function<void()> &ours,
             const std::function<void()> &aten) {
  auto add = [](const std::string &title, const std::function<void()> &call) {
    benchmark::RegisterBenchmark(title, [call](benchmark::State &state) {
      while (state.KeepRunning())
        call();
    })->Unit(benchmark::kMicrosecond);
  };
  add(name + "/hyperplan", ours);
  add(name + "/aten", aten);
}

void addOptimizer(int64_t count) {
  Tensor weights = at::randn(count), gradient = at::randn(count), first = at::randn(count);
  Tensor second = first.square(), step = first.new_ones({}), norm = step.to(at::kDouble);
  AdamWOptions options;
  compare(
      c10::str("adamw/", count), [=] { adamW(weights, gradient, first, second, options); },
      [=] {
        at::_fused_adamw_(weights, gradient, first, second, {}, step, options.learningRate,
                          options.beta1, options.beta2, options.weightDecay, options.epsilon,
                          /*amsgrad=*/false, /*maximize=*/false);
      });
  compare(
      c10::str("squared_norm/", count), [=] { squaredNorm({gradient}, norm); },
      [=] { gradient.norm(); });
}

void addAttention(int64_t batch, int64_t heads, int64_t keyHeads, int64_t length, int64_t size) {
  auto random = [&](int64_t count) {
    return at::randn({batch, length, count, size}).transpose(1, 2);
  };
  Tensor query = random(heads), key = random(keyHeads), value = random(keyHeads);
  Tensor output, logSumExp, grad = random(heads);
  double scale = 1 / std::sqrt(double(size));
  std::tie(output, logSumExp) = attention(query, key, value, {}, true, scale);
  std::string shape = c10::str(batch, "x", heads, "x", length, "x", size);
  compare(
      "attention/" + shape, [=] { attention(query, key, value, {}, true, scale); },
      [=] { at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, true); });
  compare(
      "attention_backward/" + shape,
      [=] { attentionBackward(grad, query, key, value, output, logSumExp, {}, true, scale); },
      [=] {
        at::_scaled_dot_product_flash_attention_for_cpu_backward(grad, query, key, value, output,
                                                                 logSumExp, 0, true);
      });
}

/// ATen's backward is autograd's, so these time both directions together.
void addRowOps(int64_t rows, int64_t width) {
  Tensor x = at::randn({rows, width}), grad = at::randn({rows, width}), weight = at::randn(width);
  Tensor labels = at::arange(rows).remainder(width), ones = x.new_ones(rows), seed = at::arange(2);
  std::vector<Tensor> positions = {at::arange(rows), at::arange(width)};
  auto leaf = [](const Tensor &tensor) { return tensor.detach().requires_grad_(); };
  std::string shape = c10::str(rows, "x", width);
  compare(
      "cross_entropy_and_backward/" + shape,
      [=] { crossEntropyBackward(ones, x, std::get<1>(crossEntropy(x, labels, -1)), labels, -1); },
      [=] { at::cross_entropy_loss(leaf(x), labels).backward(); });
  compare(
      "rms_norm_and_backward/" + shape,
      [=] { rmsNormBackward(grad, x, weight, std::get<1>(rmsNorm(x, weight, 1e-6))); },
      [=] { at::rms_norm(leaf(x), width, leaf(weight), 1e-6).backward(grad); });
  compare(
      "dropout/" + shape, [=] { dropout(x, positions, x.sizes(), 0.1, seed, 0); },
      [=] { at::dropout(x, 0.1, /*train=*/true); });
}

} // namespace
} // namespace hp::kernels

int main(int argc, char **argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv))
    return 1;
  at::set_num_threads(1);
  hp::kernels::addOptimizer(1 << 23);
  hp::kernels::addAttention(4, 4, 2, 128, 32);
  hp::kernels::addAttention(4, 8, 4, 256, 64);
  hp::kernels::addAttention(1, 12, 12, 1024, 64);
  hp::kernels::addRowOps(512, 2048);
  benchmark::RunSpecifiedBenchmarks();
}
