#include "runtime/plan/Check.h"

#include "runtime/plan/LoadedPlan.h"

#include <algorithm>
#include <format>
#include <set>

namespace hp {
namespace {

using namespace plan;

/// Bounds on what is multiplied or added later, far beyond any real job.
constexpr int64_t kMaxElements = int64_t{1} << 56;
constexpr int64_t kMaxMeshPositions = int64_t{1} << 31;

template <typename... Args>
void require(bool holds, std::format_string<Args...> flaw, Args &&...args) {
  if (!holds)
    throw std::invalid_argument(std::format(flaw, std::forward<Args>(args)...));
}

void checkIndex(uint64_t index, size_t count, std::string_view kind) {
  require(index < count, "it refers to {} {}, but has only {}", kind, index, count);
}

void checkShape(const Shape &shape) {
  int64_t elements = 1;
  for (int64_t size : shape) {
    require(size >= 0 && size <= kMaxElements / elements, "a tensor has a dimension of {}", size);
    elements *= std::max<int64_t>(size, 1);
  }
}

class Checker {
public:
  explicit Checker(const LoadedPlan &loaded)
      : loaded(loaded), root(loaded.tables()), stage(loaded.stage()) {}

  void run() const {
    checkMesh();
    for (uint32_t type = 0; type < root.types.size(); ++type)
      checkType(type);
    for (const auto &input : root.inputs) {
      toScalarType(input->dtype);
      checkShape(input->shape);
    }
    require(stage.arena_bytes <= kMaxElements, "its arena has {} bytes", stage.arena_bytes);
    for (uint32_t value = 0; value < stage.values.size(); ++value)
      checkHome(value);
    for (const auto &view : stage.views)
      check(*view);
    checkState();
    for (const auto &function : stage.functions)
      for (const auto &instruction : function->instructions)
        check(*instruction);
    for (const Task &task : stage.schedule) {
      checkIndex(task.function(), stage.functions.size(), "function");
      checkIndex(task.microbatch(), loaded.microbatches(), "micro-batch");
    }
    checkScalar(stage.loss);
    checkScalar(stage.gradient_norm);
  }

private:
  void checkMesh() const {
    std::set<std::string> names;
    int64_t positions = 1;
    for (const hp::Axis &axis : loaded.mesh().axes) {
      require(names.insert(axis.name).second, "its mesh has two axes '{}'", axis.name);
      require(axis.size >= 1 && axis.size <= kMaxMeshPositions / positions,
              "its mesh has an axis {}={}", axis.name, axis.size);
      positions *= axis.size;
    }
  }

  void checkAxes(const std::vector<hp::Axis> &axes) const {
    for (const hp::Axis &axis : axes) {
      const hp::Axis *known = loaded.mesh().find(axis.name);
      require(known && *known == axis, "the axis {}={} is not in its mesh", axis.name, axis.size);
    }
  }

  void checkType(uint32_t type) const {
    toScalarType(root.types[type]->dtype);
    const hp::Placement &placement = loaded.placementOfType(type);
    checkShape(placement.shape());
    checkAxes(placement.splitAxes());
    checkAxes(placement.partialAxes());
    // Tensors are made once, so all micro-batches must share their shapes.
    Coordinates last{{std::string(kTimeAxis), loaded.microbatches() - 1}};
    require(placement.localShape(last) == placement.localShape(),
            "the micro-batches of {} differ in size", placement.str());
  }

  void checkValue(uint32_t value) const { checkIndex(value, stage.values.size(), "value"); }

  /// The most that any rank holds.
  int64_t elementsOf(uint32_t value) const {
    checkValue(value);
    return loaded.placementOf(value).localElements();
  }
  uint64_t bytesOf(uint32_t value) const {
    int64_t elements = elementsOf(value);
    return elements * c10::elementSize(loaded.dtypeOf(value));
  }
  void checkScalar(uint32_t value) const {
    require(elementsOf(value) == 1, "value {} is not a scalar", value);
  }

  void checkInArena(uint64_t offset, uint64_t bytes, uint32_t value) const {
    require(offset <= stage.arena_bytes && bytes <= stage.arena_bytes - offset,
            "value {} takes {} bytes at offset {} of an arena of {}", value, bytes, offset,
            stage.arena_bytes);
    require(offset % c10::elementSize(loaded.dtypeOf(value)) == 0, "value {} is misaligned", value);
  }

  void checkHome(uint32_t value) const {
    const ValueT &table = *stage.values[value];
    checkIndex(table.type, root.types.size(), "type");
    if (const InViewT *home = table.home.AsInView())
      return checkIndex(home->view, stage.views.size(), "view");
    const InArenaT *home = table.home.AsInArena();
    if (!home)
      throw std::invalid_argument(std::format("value {} has no home", value));
    checkInArena(home->offset, bytesOf(value), value);
    size_t rank = loaded.placementOf(value).dims().size();
    std::set<uint32_t> dims(home->order.begin(), home->order.end());
    require(dims.empty() ||
                (home->order.size() == rank && dims.size() == rank && *dims.rbegin() == rank - 1),
            "the order of value {} does not list its dimensions", value);
  }

  void checkState() const {
    for (const auto &bucket : stage.buckets)
      check(*bucket);
    for (const auto &buffer : stage.buffers) {
      checkValue(buffer->value);
      require(loaded.placementOf(buffer->value).isReplicated(), "a buffer is not whole");
      if (buffer->persistent)
        require(!buffer->names.empty(), "a persistent buffer has no name");
      else
        checkData(buffer->initial, buffer->value);
    }
    for (const auto &constant : stage.constants)
      checkData(constant->data, constant->value);
  }

  void checkData(const std::vector<uint8_t> &data, uint32_t value) const {
    require(data.size() == bytesOf(value), "value {} takes {} bytes, but its data has {}", value,
            bytesOf(value), data.size());
  }

  void check(const BucketT &bucket) const {
    Mesh shards{decode(bucket.shard_axes)};
    checkAxes(shards.axes);
    std::set<hp::Axis> distinct(shards.axes.begin(), shards.axes.end());
    require(distinct.size() == shards.axes.size() && !shards.find(kTimeAxis),
            "bucket '{}' is sharded along {}", bucket.name, shards.str());
    int64_t count = shards.worldSize();
    require(bucket.length % count == 0 && bucket.length / count == elementsOf(bucket.value),
            "the shards of bucket '{}' do not make up its {} elements", bucket.name, bucket.length);
    for (const auto &member : bucket.members) {
      require(!member->names.empty(), "a parameter has no name");
      checkIndex(member->type, root.types.size(), "type");
      int64_t elements = loaded.placementOfType(member->type).localElements();
      require(member->offset >= 0 && member->offset <= bucket.length - elements,
              "parameter '{}' lies outside its bucket", member->names.front());
    }
  }

  void check(const ArgumentT &argument) const {
    require(argument.value.value != nullptr, "argument '{}' has no value", argument.name);
    if (const TensorArgumentT *tensor = argument.value.AsTensorArgument())
      checkValue(tensor->value);
    if (const DTypeArgumentT *dtype = argument.value.AsDTypeArgument())
      toScalarType(dtype->value);
    if (const ExtentArgumentT *extent = argument.value.AsExtentArgument())
      checkAxes(hp::Placement(checked(decode(*extent->dimension)), {}).splitAxes());
    if (const ListArgumentT *list = argument.value.AsListArgument())
      for (const auto &item : list->items)
        check(*item);
  }

  static std::vector<hp::Dimension> checked(hp::Dimension dimension) {
    std::vector<hp::Dimension> dims{std::move(dimension)};
    if (std::optional<std::string> flaw = hp::Placement::check(dims, {}))
      throw std::invalid_argument(*flaw);
    return dims;
  }

  void check(const CallT &call) const {
    for (const auto &argument : call.arguments)
      check(*argument);
    for (int32_t result : call.results)
      if (result != -1)
        checkValue(result);
  }

  void check(const LoadInputT &load) const {
    checkIndex(load.input, root.inputs.size(), "input");
    checkValue(load.result);
    const InputT &input = *root.inputs[load.input];
    require(loaded.placementOf(load.result).shape() == input.shape &&
                loaded.dtypeOf(load.result) == toScalarType(input.dtype),
            "input '{}' is loaded into a value of another type", input.name);
  }

  void check(const LoadSeedT &load) const {
    require(elementsOf(load.result) == 2 && loaded.dtypeOf(load.result) == c10::kLong,
            "the seed is not two 64-bit integers");
  }

  void checkSameShape(uint32_t source, uint32_t result) const {
    checkValue(source);
    checkValue(result);
    require(loaded.placementOf(source).localShape() == loaded.placementOf(result).localShape(),
            "value {} is copied into value {}, which has another shape", source, result);
  }
  void check(const CopyT &copy) const { checkSameShape(copy.source, copy.result); }
  void check(const AccumulateT &accumulate) const {
    checkSameShape(accumulate.source, accumulate.result);
    decode(accumulate.reduction);
  }

  void check(const FillT &fill) const {
    require(fill.sources.size() == fill.offsets.size(), "a fill has {} sources and {} offsets",
            fill.sources.size(), fill.offsets.size());
    int64_t length = elementsOf(fill.result);
    for (size_t i = 0; i < fill.sources.size(); ++i)
      require(fill.offsets[i] >= 0 && fill.offsets[i] <= length - elementsOf(fill.sources[i]),
              "value {} is placed outside value {}", fill.sources[i], fill.result);
  }

  void check(const RedistributeT &table) const {
    checkValue(table.source);
    checkValue(table.result);
    require(loaded.dtypeOf(table.source) == loaded.dtypeOf(table.result),
            "value {} is redistributed into another dtype", table.source);
    Step step{decode(table.kind), decode(table.axes), loaded.placementOf(table.source),
              loaded.placementOf(table.result)};
    checkAxes(step.axes);
    if (std::optional<std::string> flaw = step.check())
      throw std::invalid_argument(*flaw);
    if (uint64_t scratch = step.scratchElements())
      checkInArena(table.scratch_offset, scratch * c10::elementSize(loaded.dtypeOf(table.result)),
                   table.result);
  }

  void check(const WaitT &wait) const { checkValue(wait.result); }

  void check(const SquaredNormT &norm) const {
    for (uint32_t source : norm.sources)
      checkValue(source);
    checkScalar(norm.result);
  }

  void check(const AdamWT &update) const {
    checkIndex(update.bucket, stage.buckets.size(), "bucket");
    const BucketT &bucket = *stage.buckets[update.bucket];
    for (uint32_t value : {update.gradient, update.first_moment, update.second_moment})
      require(elementsOf(value) == elementsOf(bucket.value),
              "value {} is not laid out as bucket '{}' is", value, bucket.name);
    checkScalar(update.norm);
  }

  void check(const InstructionT &instruction) const {
    // A plan may have no locations at all.
    checkIndex(instruction.location, std::max<size_t>(root.locations.size(), 1), "location");
    visitOperation(instruction, [&](const auto &operation) { check(operation); });
  }

  const LoadedPlan &loaded;
  const PlanT &root;
  const StageT &stage;
};

} // namespace

void checkPlan(const LoadedPlan &plan) {
  require(plan.tables().version >= 1, "it has no version");
  require(plan.tables().stages.size() == 1, "it has {} stages instead of 1",
          plan.tables().stages.size());
  Checker(plan).run();
}

} // namespace hp
