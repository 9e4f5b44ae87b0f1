// Writes plans of several stages by hand. They have only what the verifier reads.

#pragma once

#include "runtime/plan/Schema.h"

#include <utility>

namespace hp::sketch {

/// Each value and each frame gets this many bytes.
inline constexpr uint64_t kCell = 256;

using Operations = std::vector<plan::OperationUnion>;

template <typename Table>
plan::OperationUnion operation(Table &&table) {
  plan::OperationUnion result;
#ifndef __clang_analyzer__ // It does not see that the union frees its table.
  result.Set(std::forward<Table>(table));
#endif
  return result;
}

inline plan::CallT callOf(const std::vector<uint32_t> &operands,
                          const std::vector<uint32_t> &results) {
  plan::ListArgumentT list;
  for (uint32_t operand : operands)
    list.items.emplace_back(std::make_unique<plan::ArgumentT>())
        ->value.Set(plan::TensorArgumentT{.value = operand});
  plan::CallT call;
  call.arguments.emplace_back(std::make_unique<plan::ArgumentT>())->value.Set(std::move(list));
  call.results.assign(results.begin(), results.end());
  return call;
}

inline plan::OperationUnion compute(const std::vector<uint32_t> &operands,
                                    const std::vector<uint32_t> &results) {
  return operation(callOf(operands, results));
}
inline plan::OperationUnion send(uint32_t value, uint32_t label, int32_t peer = -1) {
  return operation(plan::TransferT{.is_send = true, .value = value, .peer = peer, .label = label});
}
inline plan::OperationUnion receive(uint32_t value, uint32_t label, int32_t peer = -1) {
  return operation(plan::TransferT{.is_send = false, .value = value, .peer = peer, .label = label});
}
inline plan::OperationUnion finishSend(uint32_t value, uint32_t label) {
  return operation(plan::FinishTransferT{.is_send = true, .value = value, .label = label});
}
inline plan::OperationUnion finishReceive(uint32_t value, uint32_t label) {
  return operation(plan::FinishTransferT{.is_send = false, .value = value, .label = label});
}
inline plan::OperationUnion start(StepKind kind, const std::vector<Axis> &axes, uint32_t source,
                                  uint32_t result, uint64_t scratch = 0) {
  plan::RedistributeT table;
  table.kind = plan::encode(kind);
  table.axes = plan::encode(axes);
  table.source = source;
  table.result = result;
  table.scratch_offset = scratch;
  return operation(std::move(table));
}
inline plan::OperationUnion waitFor(uint32_t result) {
  return operation(plan::WaitT{.result = result});
}

inline Placement whole(int64_t size = 4) { return Placement(Shape{size}); }
inline Placement partial(const std::vector<Axis> &axes, int64_t size = 4) {
  return {{Dimension(size)}, axes};
}
inline Placement split(const Axis &axis, int64_t size) {
  return whole(size).with(axis, Split::inChunks(0, size, axis.size)).value();
}

/// The nth instruction of each function is at "model.py:n".
class Stage {
public:
  Stage(plan::PlanT &root, size_t number) : tables(*root.stages[number]), root(root) {
    tables.loss = tables.gradient_norm = value(Placement(Shape{}));
  }

  uint64_t allocate() { return std::exchange(tables.arena_bytes, tables.arena_bytes + kCell); }

  uint32_t valueAt(uint32_t frame, uint64_t offset, const Placement &placement = whole(),
                   plan::DType dtype = plan::DType::Float32) {
    auto &type = root.types.emplace_back(std::make_unique<plan::TensorTypeT>());
    type->dtype = dtype;
    type->placement = plan::encode(placement);
    auto &table = tables.values.emplace_back(std::make_unique<plan::ValueT>());
    table->type = root.types.size() - 1;
    table->home.Set(plan::InArenaT{.offset = offset, .frame = frame});
    return tables.values.size() - 1;
  }

  /// In memory of its own.
  uint32_t value(const Placement &placement = whole(), plan::DType dtype = plan::DType::Float32) {
    return valueAt(0, allocate(), placement, dtype);
  }

  /// In a frame of its own, which lies at `offsets`.
  uint32_t framed(std::vector<uint64_t> offsets, const Placement &placement = whole()) {
    tables.frames.push_back(std::make_unique<plan::FrameT>(
        plan::FrameT{.bytes = kCell, .offsets = std::move(offsets)}));
    return valueAt(tables.frames.size(), 0, placement);
  }

  uint32_t view(uint32_t source) {
    uint32_t result = valueAt(0, 0);
    tables.values[result]->home.Set(
        plan::InViewT{.view = static_cast<uint32_t>(tables.views.size())});
    tables.views.push_back(std::make_unique<plan::CallT>(callOf({source}, {result})));
    return result;
  }

  plan::InArenaT &homeOf(uint32_t value) { return *tables.values[value]->home.AsInArena(); }

  uint32_t function(std::string name, const Operations &operations) {
    plan::FunctionT &table = *tables.functions.emplace_back(std::make_unique<plan::FunctionT>());
    table.name = std::move(name);
    for (const plan::OperationUnion &each : operations) {
      auto location = static_cast<uint32_t>(table.instructions.size());
      if (location == root.locations.size())
        root.locations.push_back("model.py:" + std::to_string(location + 1));
      table.instructions.push_back(std::make_unique<plan::InstructionT>(
          plan::InstructionT{.operation = each, .location = location}));
    }
    return tables.functions.size() - 1;
  }

  void run(uint32_t function, uint32_t microbatch = 0, int32_t peer = -1) {
    tables.schedule.emplace_back(function, microbatch, microbatch, peer);
  }
  void runOnce(std::string name, const Operations &operations) {
    run(function(std::move(name), operations));
  }

  plan::StageT &tables;

private:
  plan::PlanT &root;
};

class Plan {
public:
  explicit Plan(const Mesh &mesh) {
    root->mesh = plan::encode(mesh.axes);
    const Axis *pipeline = mesh.find("pp");
    for (int64_t number = 0; number < (pipeline ? pipeline->size : 1); ++number) {
      root->stages.push_back(std::make_unique<plan::StageT>());
      stages.emplace_back(*root, number);
    }
  }

  Stage &operator[](size_t number) { return stages[number]; }
  plan::PlanT &tables() const { return *root; }

private:
  std::unique_ptr<plan::PlanT> root = std::make_unique<plan::PlanT>();
  std::vector<Stage> stages;
};

} // namespace hp::sketch
