#include "runtime/executor/KernelLibrary.h"

#include "runtime/Error.h"
#include "runtime/code/PtxKernel.h"
#include "runtime/device/Device.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <algorithm>

namespace hp {
namespace {

/// The fewest work items that repay waking another thread.
int64_t grainOf(const plan::KernelT &kernel) {
  constexpr int64_t kElementsPerThread = 16384;
  int64_t elements = 1;
  for (const auto &parameter : kernel.parameters)
    elements = std::max(elements, c10::multiply_integers(parameter->shape));
  return std::max<int64_t>(kernel.work_items / std::max<int64_t>(elements / kElementsPerThread, 1),
                           1);
}

} // namespace

const KernelLibrary::Launch &KernelLibrary::load(uint32_t kernel) {
  if (auto found = loaded.find(kernel); found != loaded.end())
    return found->second;
  if (auto found = refusals.find(kernel); found != refusals.end())
    throw Error(found->second);
  try {
    return loaded.emplace(kernel, device.is_cpu() ? loadForCpu(kernel) : loadForGpu(kernel))
        .first->second;
  } catch (const Error &refusal) {
    refusals.emplace(kernel, refusal.what());
    throw;
  }
}

KernelLibrary::Launch KernelLibrary::loadForCpu(uint32_t kernel) {
  if (!code)
    code.emplace(root);
  const plan::KernelT &table = *root.kernels[kernel];
  return [entry = code->entryOf(kernel), items = table.work_items,
          grain = grainOf(table)](std::span<void *const> addresses) {
    at::parallel_for(0, items, grain,
                     [&](int64_t begin, int64_t end) { entry(addresses.data(), begin, end); });
  };
}

KernelLibrary::Launch KernelLibrary::loadForGpu(uint32_t kernel) const {
  return [ptx = PtxKernel(*root.kernels[kernel]), gpu = device](std::span<void *const> addresses) {
    ptx.launch(addresses, computeStream(gpu).native_handle());
  };
}

} // namespace hp
