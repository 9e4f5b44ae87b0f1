// A plan's kernels for the CPU, in memory that can be executed but not written.

#pragma once

#include "runtime/plan/Plan_generated.h"

namespace hp {

class MachineCode {
public:
  using Entry = void (*)(void *const *parameters, int64_t begin, int64_t end);

  /// Throws hp::Error if the system forbids such memory. `root` must outlive it.
  explicit MachineCode(const plan::PlanT &root);

  /// Throws hp::Error if this processor cannot run the plan's `kernels[kernel]`.
  Entry entryOf(uint32_t kernel) const;

private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte *start) const;
  };

  const plan::PlanT &root;
  std::vector<size_t> offsets;
  std::unique_ptr<std::byte, Unmap> mapping;
};

} // namespace hp
