// A plan that has been read and checked, so that its users may trust its indices and offsets.

#pragma once

#include "runtime/plan/Schema.h"

#include <c10/core/ScalarType.h>

#include <filesystem>
#include <span>

namespace hp {

class LoadedPlan {
public:
  /// Throws hp::Error, naming the file, if it is not a sound plan of a known version.
  static LoadedPlan read(const std::filesystem::path &path);
  /// Likewise for a plan in memory. `name` is for messages.
  LoadedPlan(std::span<const uint8_t> bytes, const std::string &name);

  const Mesh &mesh() const { return grid; }
  int64_t microbatches() const;
  const plan::PlanT &tables() const { return *root; }
  const plan::StageT &stage() const { return *root->stages.front(); }

  const Placement &placementOfType(uint32_t type) const { return placements[type]; }
  const Placement &placementOf(uint32_t value) const;
  c10::ScalarType dtypeOf(uint32_t value) const;
  /// The AdamW instructions. A bucket that has none is frozen.
  std::vector<const plan::AdamWT *> updates() const;
  /// A hash of the plan's bytes, by which ranks see that they hold the same one.
  uint64_t fingerprint() const { return hash; }

private:
  void decodeTypes();

  std::unique_ptr<plan::PlanT> root;
  Mesh grid;
  std::vector<Placement> placements;
  uint64_t hash = 0;
};

c10::ScalarType toScalarType(plan::DType dtype);

/// Calls `visitor` with the instruction's table. Throws std::invalid_argument if it has none.
template <typename Visitor>
auto visitOperation(const plan::InstructionT &instruction, const Visitor &visitor) {
  const plan::OperationUnion &operation = instruction.operation;
  switch (operation.value ? operation.type : plan::Operation::NONE) {
  case plan::Operation::Call:
    return visitor(*operation.AsCall());
  case plan::Operation::LoadInput:
    return visitor(*operation.AsLoadInput());
  case plan::Operation::LoadSeed:
    return visitor(*operation.AsLoadSeed());
  case plan::Operation::Copy:
    return visitor(*operation.AsCopy());
  case plan::Operation::Fill:
    return visitor(*operation.AsFill());
  case plan::Operation::Accumulate:
    return visitor(*operation.AsAccumulate());
  case plan::Operation::Redistribute:
    return visitor(*operation.AsRedistribute());
  case plan::Operation::Wait:
    return visitor(*operation.AsWait());
  case plan::Operation::SquaredNorm:
    return visitor(*operation.AsSquaredNorm());
  case plan::Operation::AdamW:
    return visitor(*operation.AsAdamW());
  case plan::Operation::Transfer:
  case plan::Operation::FinishTransfer:
  case plan::Operation::NONE:
    break;
  }
  throw std::invalid_argument("an instruction is of no known kind");
}

} // namespace hp
