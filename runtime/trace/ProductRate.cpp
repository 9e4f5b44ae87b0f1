#include "runtime/trace/ProductRate.h"

#include "kernels/Product.h"
#include "runtime/device/Device.h"
#include "runtime/executor/Stopwatch.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace hp {

double measureProductRate(c10::Device device, c10::ScalarType dtype) {
  // Each thread gets about as much work as one has alone.
  const int64_t size =
      device.is_cpu() ? 256 * std::lround(3 * std::cbrt(at::get_num_threads())) : int64_t{4096};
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
  return 2 * std::pow(static_cast<double>(size), 3) /
         secondsOf(std::ranges::min(timings, {}, secondsOf));
}

} // namespace hp
