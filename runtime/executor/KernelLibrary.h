// Makes a plan's generated kernels ready to run on a rank's device, each once.

#pragma once

#include "runtime/code/MachineCode.h"

#include <c10/core/Device.h>

#include <functional>
#include <map>
#include <optional>
#include <span>

namespace hp {

class KernelLibrary {
public:
  /// Takes the address of each parameter. On a GPU it only enqueues the work.
  using Launch = std::function<void(std::span<void *const>)>;

  /// `root` must outlive it, and it must outlive what it gives.
  KernelLibrary(const plan::PlanT &root, c10::Device device) : root(root), device(device) {}

  /// Throws hp::Error with the reason if the plan's `kernels[kernel]` cannot run here.
  const Launch &load(uint32_t kernel);

private:
  Launch loadForCpu(uint32_t kernel);
  Launch loadForGpu(uint32_t kernel) const;

  const plan::PlanT &root;
  c10::Device device;
  std::optional<MachineCode> code;
  std::map<uint32_t, Launch> loaded;
  std::map<uint32_t, std::string> refusals;
};

} // namespace hp
