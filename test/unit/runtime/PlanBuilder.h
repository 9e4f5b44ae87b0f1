// Writes small plans by hand.

#pragma once

#include "runtime/Error.h"
#include "runtime/plan/LoadedPlan.h"

#include <gmock/gmock.h>

#include <random>

namespace hp {

template <typename Table>
plan::ArgumentT argument(std::string name, Table table) {
  plan::ArgumentT result;
  result.name = std::move(name);
  result.value.Set(std::move(table));
  return result;
}

inline plan::ArgumentT tensor(std::string name, uint32_t value) {
  return argument(std::move(name), plan::TensorArgumentT{.value = value});
}
inline plan::ArgumentT integer(std::string name, int64_t value) {
  return argument(std::move(name), plan::IntArgumentT{.value = value});
}
inline plan::ArgumentT real(std::string name, double value) {
  return argument(std::move(name), plan::FloatArgumentT{.value = value});
}
inline plan::ArgumentT boolean(std::string name, bool value) {
  return argument(std::move(name), plan::BoolArgumentT{.value = value});
}
inline plan::ArgumentT list(std::string name, const std::vector<plan::ArgumentT> &items) {
  plan::ListArgumentT table;
  for (const plan::ArgumentT &item : items)
    table.items.push_back(std::make_unique<plan::ArgumentT>(item));
  return argument(std::move(name), std::move(table));
}
inline plan::ArgumentT integers(std::string name, const Shape &values) {
  std::vector<plan::ArgumentT> items;
  for (int64_t value : values)
    items.push_back(integer("", value));
  return list(std::move(name), items);
}

/// It starts with one stage of one function, run once for each micro-batch. Whatever is added goes
/// to the latest of each. Every instruction is at "model.py:7: block".
class PlanBuilder {
public:
  explicit PlanBuilder(const Mesh &mesh = {{{"dp", 1}}}) {
    root.version = plan::kPlanVersion;
    root.mesh = plan::encode(mesh.axes);
    root.locations = {"model.py:7: block"};
    beginStage();
    beginFunction("step");
    const Axis *time = mesh.find(kTimeAxis);
    for (uint32_t microbatch = 0; microbatch < (time ? time->size : 1); ++microbatch)
      schedule(0, microbatch);
  }

  void beginStage() {
    root.stages.push_back(std::make_unique<plan::StageT>());
    stage().loss = stage().gradient_norm = value(Shape{});
  }
  uint32_t beginFunction(std::string name) {
    stage().functions.emplace_back(std::make_unique<plan::FunctionT>())->name = std::move(name);
    return stage().functions.size() - 1;
  }
  /// In the slot of the same number.
  void schedule(uint32_t function, uint32_t microbatch, int32_t peer = -1) {
    stage().schedule.emplace_back(function, microbatch, microbatch, peer);
  }

  plan::StageT &stage() { return *root.stages.back(); }
  plan::InArenaT &homeOf(uint32_t value) { return *stage().values[value]->home.AsInArena(); }

  uint32_t type(const Placement &placement, plan::DType dtype = plan::DType::Float32) {
    auto &table = root.types.emplace_back(std::make_unique<plan::TensorTypeT>());
    table->dtype = dtype;
    table->placement = plan::encode(placement);
    return root.types.size() - 1;
  }

  /// In memory of its own.
  uint32_t value(const Placement &placement, plan::DType dtype = plan::DType::Float32) {
    auto &table = stage().values.emplace_back(std::make_unique<plan::ValueT>());
    table->type = type(placement, dtype);
    table->home.Set(plan::InArenaT{.offset = stage().arena_bytes});
    uint64_t bytes = placement.localElements() * c10::elementSize(toScalarType(dtype));
    stage().arena_bytes += (bytes + plan::kAlignment - 1) / plan::kAlignment * plan::kAlignment;
    return stage().values.size() - 1;
  }
  uint32_t value(const Shape &shape, plan::DType dtype = plan::DType::Float32) {
    return value(Placement(shape), dtype);
  }
  /// In a frame of its own, with memory for each of `slots`.
  uint32_t inFrame(const Placement &placement, uint32_t slots,
                   plan::DType dtype = plan::DType::Float32) {
    uint32_t result = value(placement, dtype);
    auto &frame = stage().frames.emplace_back(std::make_unique<plan::FrameT>());
    frame->bytes = stage().arena_bytes - homeOf(result).offset;
    stage().arena_bytes = std::exchange(homeOf(result).offset, 0);
    for (uint32_t slot = 0; slot < slots; ++slot, stage().arena_bytes += frame->bytes)
      frame->offsets.push_back(stage().arena_bytes);
    homeOf(result).frame = stage().frames.size();
    return result;
  }
  uint32_t columnMajor(const Shape &shape) {
    uint32_t result = value(shape);
    homeOf(result).order = {1, 0};
    return result;
  }

  uint32_t view(const std::string &target, const std::vector<plan::ArgumentT> &arguments,
                const Shape &shape) {
    uint32_t result = value(shape);
    stage().values[result]->home.Set(
        plan::InViewT{.view = static_cast<uint32_t>(stage().views.size())});
    stage().views.push_back(std::make_unique<plan::CallT>(callOf(target, arguments, {result})));
    return result;
  }

  uint32_t input(std::string name, const Shape &shape, plan::DType dtype = plan::DType::Float32) {
    root.inputs.push_back(std::make_unique<plan::InputT>(
        plan::InputT{.name = std::move(name), .dtype = dtype, .shape = shape}));
    return root.inputs.size() - 1;
  }

  /// A bucket of one parameter.
  uint32_t parameter(std::vector<std::string> names, const Shape &shape) {
    Placement placement(shape);
    auto &bucket = stage().buckets.emplace_back(std::make_unique<plan::BucketT>());
    bucket->length = placement.localElements();
    bucket->value = value(Shape{bucket->length});
    bucket->members.push_back(std::make_unique<plan::MemberT>(
        plan::MemberT{.names = std::move(names), .type = type(placement)}));
    return bucket->value;
  }

  template <typename Table>
  void add(Table table) {
    auto &instructions = stage().functions.back()->instructions;
    instructions.emplace_back(std::make_unique<plan::InstructionT>())
        ->operation.Set(std::move(table));
  }
  void call(const std::string &target, const std::vector<plan::ArgumentT> &arguments,
            const std::vector<int64_t> &results) {
    add(callOf(target, arguments, results));
  }

  std::vector<uint8_t> bytes() const {
    flatbuffers::FlatBufferBuilder builder;
    plan::FinishPlanBuffer(builder, plan::Plan::Pack(builder, &root));
    return {builder.GetBufferPointer(), builder.GetBufferPointer() + builder.GetSize()};
  }
  LoadedPlan load() const { return {bytes(), "test.plan"}; }

  static plan::CallT callOf(const std::string &target,
                            const std::vector<plan::ArgumentT> &arguments,
                            const std::vector<int64_t> &results) {
    plan::CallT table;
    table.target = target;
    for (const plan::ArgumentT &item : arguments)
      table.arguments.push_back(std::make_unique<plan::ArgumentT>(item));
    table.results.assign(results.begin(), results.end());
    return table;
  }

  plan::PlanT root;
};

/// The message of the hp::Error that `work` throws.
template <typename Work>
std::string refusalOf(const Work &work) {
  try {
    work();
  } catch (const Error &refusal) {
    return refusal.what();
  }
  return "(accepted)";
}

/// How many copies of a plan, each with one byte set at random, are refused by name.
inline int refusalsOfDamagedCopies(const std::vector<uint8_t> &sound, int copies) {
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < copies; ++trial) {
    std::vector<uint8_t> bytes = sound;
    bytes[random() % bytes.size()] = random();
    refused += refusalOf([&] { LoadedPlan(bytes, "hit.plan"); }).starts_with("hit.plan");
  }
  return refused;
}

} // namespace hp
