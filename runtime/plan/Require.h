// How the checks of a plan's tables refuse one: by std::invalid_argument, with the flaw.

#pragma once

#include "ir/placement/Placement.h"
#include "runtime/plan/Limits.h"

#include <algorithm>
#include <format>
#include <stdexcept>

namespace hp::plan {

template <typename... Args>
void require(bool holds, std::format_string<Args...> flaw, Args &&...args) {
  if (!holds)
    throw std::invalid_argument(std::format(flaw, std::forward<Args>(args)...));
}

inline void checkIndex(uint64_t index, size_t count, std::string_view kind) {
  require(index < count, "it refers to {} {}, but has only {}", kind, index, count);
}

inline void checkShape(const Shape &shape) {
  require(std::ssize(shape) <= kMaxDimensions, "a tensor has {} dimensions, but the most is {}",
          shape.size(), kMaxDimensions);
  int64_t elements = 1;
  for (int64_t size : shape) {
    require(size >= 0 && size <= kMaxElements / elements, "a tensor has a dimension of {}", size);
    elements *= std::max<int64_t>(size, 1);
  }
}

} // namespace hp::plan
