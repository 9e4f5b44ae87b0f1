#include "runtime/memory/Arena.h"

#include "runtime/Error.h"
#include "runtime/Text.h"

#include <ATen/ops/zeros.h>

#include <format>

namespace hp {

Arena::Arena(size_t bytes, c10::Device device) : place(device), length(bytes) {
  if (device.is_cpu()) {
    pages.emplace(bytes).prefault();
    start = pages->data();
    return;
  }
  try {
    onGpu = at::zeros({static_cast<int64_t>(bytes)}, at::TensorOptions(c10::kByte).device(device));
  } catch (const c10::OutOfMemoryError &) {
    throw Error(std::format("the plan needs {} on each GPU, but GPU {} does not have that much "
                            "free; compile it with more --microbatches, or with a larger fsdp",
                            formatBytes(static_cast<double>(bytes)), int{device.index()}));
  }
  start = static_cast<std::byte *>(onGpu.data_ptr());
}

} // namespace hp
