// A rank's arena, and the local tensor of each of the plan's values.

#pragma once

#include "runtime/memory/Arena.h"
#include "runtime/plan/LoadedPlan.h"

#include <ATen/core/Tensor.h>

namespace hp {

class Values {
public:
  /// Makes all tensors of the rank's stage, and fills the constants and the buffers that the plan
  /// holds. All else is zero. `plan` must outlive it.
  Values(const LoadedPlan &plan, Coordinates coordinates, c10::Device device);

  const LoadedStage &stage() const { return loaded; }
  const Coordinates &coordinates() const { return position; }
  c10::Device device() const { return arena.device(); }
  const at::Tensor &operator[](uint32_t value) const;
  /// For a value that is addressed as plain memory. Throws hp::Error if it has another layout.
  const at::Tensor &rowMajor(uint32_t value) const;
  std::byte *arenaAt(uint64_t offset) const { return arena.data() + offset; }

  /// Points the tensors of the stage's `frames[frame]`, and all views of them, at the memory of
  /// `slot`. So keep tensors from one task to the next, and never their addresses.
  void moveFrame(uint32_t frame, uint32_t slot);

  /// Sets all bits of the memory that no step may rely on at its start: floats become NaN.
  void poison() const;

private:
  struct Frame {
    /// Where it lies now.
    uint64_t offset = 0;
    /// With their offsets in it.
    std::vector<std::pair<c10::Storage, uint64_t>> storages;
  };

  at::Tensor makeInArena(uint32_t value, const plan::InArenaT &home) const;
  void makeViews(const plan::CallT &view);
  void fill(uint32_t value, const std::vector<uint8_t> &data) const;

  LoadedStage loaded;
  Coordinates position;
  Arena arena;
  std::vector<at::Tensor> tensors;
  std::vector<Frame> frames;
};

/// From the first to the last byte that a tensor can reach.
std::span<std::byte> extentOf(const at::Tensor &tensor);
bool overlap(const at::Tensor &a, const at::Tensor &b);
/// Whether two tensors of one shape and dtype have each element at the same distance from the
/// first.
bool haveSameLayout(const at::Tensor &a, const at::Tensor &b);
/// "float32 [8, 16]"
std::string describe(const at::Tensor &tensor);

} // namespace hp
