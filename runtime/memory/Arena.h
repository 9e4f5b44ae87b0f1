// The one block of memory in which a rank's planned tensors lie.

#pragma once

#include "runtime/memory/Pages.h"

#include <ATen/core/Tensor.h>

#include <optional>

namespace hp {

class Arena {
public:
  /// Zeroed. Throws hp::Error if the device has no such room.
  Arena(size_t bytes, c10::Device device);

  c10::Device device() const { return place; }
  std::byte *data() const { return start; }
  size_t size() const { return length; }
  bool contains(const void *address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start) < length;
  }

private:
  c10::Device place;
  /// One of these two owns it.
  std::optional<Pages> pages;
  at::Tensor onGpu;
  std::byte *start = nullptr;
  size_t length;
};

} // namespace hp
