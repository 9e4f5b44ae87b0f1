#include "runtime/trace/ProductRate.h"

#include "kernels/Product.h"
#include "runtime/device/Device.h"
#include "runtime/executor/Stopwatch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace hp {
namespace {

double secondsOfProduct(int64_t size, c10::Device device, c10::ScalarType dtype) {
  // Not constant: a GPU multiplies equal numbers with less power, and so at a higher clock.
  const at::Tensor factor = at::arange(size * size, at::TensorOptions(c10::kFloat).device(device))
                                .sin()
                                .to(dtype)
                                .view({size, size});
  at::Tensor product = at::empty_like(factor);
  std::array<Timing, 6> timings;
  Stopwatch stopwatch(timings, computeStream(device));
  for (size_t i = 0; i < timings.size(); ++i)
    stopwatch.time([&] {
      if (!kernels::tryOwnProduct({}, factor, factor, product))
        at::mm_out(product, factor, factor);
    });
  stopwatch.finish();
  auto secondsOf = [](const Timing &timing) {
    return std::chrono::duration<double>(timing.end - timing.begin).count();
  };
  return secondsOf(std::ranges::min(timings, {}, secondsOf));
}

} // namespace

double measureProductRate(c10::Device device, c10::ScalarType dtype) {
  // Devices differ a thousandfold, so the size grows until starting a product costs next to
  // nothing.
  constexpr int64_t kSmallest = 192, kLargest = 6144;
  constexpr double kEnoughSeconds = 5e-3;
  double best = 0;
  for (int64_t size = kSmallest; size <= kLargest; size *= 2) {
    const double seconds = secondsOfProduct(size, device, dtype);
    best = std::max(best, 2 * std::pow(static_cast<double>(size), 3) / seconds);
    if (seconds >= kEnoughSeconds)
      break;
  }
  return best;
}

} // namespace hp
