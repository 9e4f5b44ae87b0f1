#include "runtime/plan/Check.h"

#include "runtime/plan/FrameUse.h"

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

void checkAxes(const Mesh &mesh, const std::vector<hp::Axis> &axes) {
  for (const hp::Axis &axis : axes) {
    const hp::Axis *known = mesh.find(axis.name);
    require(known && *known == axis, "the axis {}={} is not in its mesh", axis.name, axis.size);
  }
}

void checkMesh(const LoadedPlan &plan) {
  std::set<std::string> names;
  int64_t positions = 1;
  for (const hp::Axis &axis : plan.mesh().axes) {
    require(names.insert(axis.name).second, "its mesh has two axes '{}'", axis.name);
    require(axis.size >= 1 && axis.size <= kMaxMeshPositions / positions,
            "its mesh has an axis {}={}", axis.name, axis.size);
    positions *= axis.size;
  }
  const hp::Axis *pipeline = plan.mesh().find(kPipelineAxis);
  int64_t stages = std::ssize(plan.tables().stages), needed = pipeline ? pipeline->size : 1;
  require(stages == needed, "it has {} stages instead of {}", stages, needed);
}

void checkType(const LoadedPlan &plan, uint32_t type) {
  toScalarType(plan.tables().types[type]->dtype);
  const hp::Placement &placement = plan.placementOfType(type);
  checkShape(placement.shape());
  checkAxes(plan.mesh(), placement.splitAxes());
  checkAxes(plan.mesh(), placement.partialAxes());
  // Tensors are made once, so all micro-batches must share their shapes.
  Coordinates last{{std::string(kTimeAxis), plan.microbatches() - 1}};
  require(placement.localShape(last) == placement.localShape(),
          "the micro-batches of {} differ in size", placement.str());
}

class StageChecker {
public:
  explicit StageChecker(const LoadedStage &loaded)
      : loaded(loaded), mesh(loaded.plan().mesh()), root(loaded.plan().tables()),
        stage(loaded.tables()) {}

  void run() const {
    require(stage.arena_bytes <= kMaxElements, "its arena has {} bytes", stage.arena_bytes);
    for (const auto &frame : stage.frames)
      check(*frame);
    for (uint32_t value = 0; value < stage.values.size(); ++value)
      checkHome(value);
    for (const auto &view : stage.views)
      check(*view);
    checkState();
    for (const auto &function : stage.functions)
      for (const auto &instruction : function->instructions)
        check(*instruction);
    checkScalar(stage.loss);
    checkScalar(stage.gradient_norm);
    FrameUse use(stage);
    checkSchedule(use);
    checkLastingValues(use);
  }

private:
  void check(const FrameT &frame) const {
    require(frame.bytes <= stage.arena_bytes, "a frame takes {} bytes of an arena of {}",
            frame.bytes, stage.arena_bytes);
    for (uint64_t offset : frame.offsets) {
      require(offset <= stage.arena_bytes - frame.bytes,
              "a frame takes {} bytes at offset {} of an arena of {}", frame.bytes, offset,
              stage.arena_bytes);
      require(offset % kAlignment == 0, "a frame is misaligned at offset {}", offset);
    }
  }

  void checkSchedule(const FrameUse &use) const {
    std::vector<std::set<uint32_t>> frames;
    frames.reserve(stage.functions.size());
    for (const auto &function : stage.functions)
      frames.push_back(use.framesOf(*function));
    for (const Task &task : stage.schedule) {
      checkIndex(task.function(), stage.functions.size(), "function");
      checkIndex(task.microbatch(), loaded.plan().microbatches(), "micro-batch");
      for (uint32_t frame : frames[task.function()])
        checkIndex(task.slot(), stage.frames[frame]->offsets.size(), "slot");
    }
  }

  void checkLastingValues(const FrameUse &use) const {
    std::vector<uint32_t> values{stage.loss, stage.gradient_norm};
    for (const auto &bucket : stage.buckets)
      values.push_back(bucket->value);
    for (const auto &buffer : stage.buffers)
      values.push_back(buffer->value);
    for (const auto &constant : stage.constants)
      values.push_back(constant->value);
    for (const AdamWT *update : loaded.updates())
      values.insert(values.end(), {update->gradient, update->first_moment, update->second_moment});
    for (uint32_t value : values)
      require(use.framesOf(value).empty(), "value {} outlives the step, but lies in a frame",
              value);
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

  /// `frame` is as in InArena.
  void checkInside(uint32_t frame, uint64_t offset, uint64_t bytes, uint32_t value) const {
    require(frame <= stage.frames.size(), "value {} lies in frame {}, but there are only {}", value,
            frame, stage.frames.size());
    uint64_t room = frame == 0 ? stage.arena_bytes : stage.frames[frame - 1]->bytes;
    require(offset <= room && bytes <= room - offset,
            "value {} takes {} bytes at offset {} of {} of {}", value, bytes, offset,
            frame == 0 ? "an arena" : "a frame", room);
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
    checkInside(home->frame, home->offset, bytesOf(value), value);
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
    checkAxes(mesh, shards.axes);
    std::set<hp::Axis> distinct(shards.axes.begin(), shards.axes.end());
    require(distinct.size() == shards.axes.size() && !shards.find(kTimeAxis) &&
                !shards.find(kPipelineAxis),
            "bucket '{}' is sharded along {}", bucket.name, shards.str());
    int64_t count = shards.worldSize();
    require(bucket.length % count == 0 && bucket.length / count == elementsOf(bucket.value),
            "the shards of bucket '{}' do not make up its {} elements", bucket.name, bucket.length);
    for (const auto &member : bucket.members) {
      require(!member->names.empty(), "a parameter has no name");
      checkIndex(member->type, root.types.size(), "type");
      int64_t elements = loaded.plan().placementOfType(member->type).localElements();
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
      checkAxes(mesh, hp::Placement(checked(decode(*extent->dimension)), {}).splitAxes());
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
    checkAxes(mesh, step.axes);
    if (std::optional<std::string> flaw = step.check())
      throw std::invalid_argument(*flaw);
    if (uint64_t scratch = step.scratchElements())
      checkInside(0, table.scratch_offset, scratch * c10::elementSize(loaded.dtypeOf(table.result)),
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

  void check(const TransferT &transfer) const { checkValue(transfer.value); }
  void check(const FinishTransferT &finish) const { checkValue(finish.value); }

  void check(const InstructionT &instruction) const {
    // A plan may have no locations at all.
    checkIndex(instruction.location, std::max<size_t>(root.locations.size(), 1), "location");
    visitOperation(instruction, [&](const auto &operation) { check(operation); });
  }

  LoadedStage loaded;
  const Mesh &mesh;
  const PlanT &root;
  const StageT &stage;
};

/// Each is loaded and saved by its name, so its copies must be alike and stay so.
void checkSharedWeights(const LoadedPlan &plan) {
  struct Copy {
    int64_t stage = 0;
    c10::ScalarType dtype;
    const hp::Placement *placement;
    bool isTrained = false;
  };
  std::map<std::string_view, Copy> latest;
  auto add = [&](std::string_view name, const Copy &copy) {
    auto [known, isNew] = latest.try_emplace(name, copy);
    const Copy other = std::exchange(known->second, copy);
    require(isNew || other.stage != copy.stage, "stage {} has '{}' twice", copy.stage, name);
    require(isNew || !(other.isTrained || copy.isTrained),
            "'{}' is trained, but stored by stages {} and {}", name, other.stage, copy.stage);
    require(other.dtype == copy.dtype && *other.placement == *copy.placement,
            "'{}' has different types in stages {} and {}", name, other.stage, copy.stage);
  };
  for (const LoadedStage &stage : plan.stages()) {
    std::set<const BucketT *> trained;
    for (const AdamWT *update : stage.updates())
      trained.insert(stage.tables().buckets[update->bucket].get());
    for (const auto &bucket : stage.tables().buckets)
      for (const auto &member : bucket->members)
        add(member->names.front(),
            {stage.index(), stage.dtypeOf(bucket->value), &plan.placementOfType(member->type),
             trained.contains(&*bucket)});
    for (const auto &buffer : stage.tables().buffers)
      if (buffer->persistent)
        add(buffer->names.front(),
            {stage.index(), stage.dtypeOf(buffer->value), &stage.placementOf(buffer->value)});
  }
}

/// That the two ends of each link agree. Only the compiler proves that they cannot deadlock.
class LinkChecker {
public:
  explicit LinkChecker(const LoadedPlan &plan) : plan(plan) {}

  void run() {
    for (const LoadedStage &stage : plan.stages()) {
      for (const Task &task : stage.tables().schedule)
        for (const auto &instruction : stage.tables().functions[task.function()]->instructions) {
          if (const TransferT *transfer = instruction->operation.AsTransfer())
            start(stage, task, *transfer);
          if (const FinishTransferT *end = instruction->operation.AsFinishTransfer())
            require(inFlight.erase({end->is_send, end->value, end->label, task.microbatch()}) == 1,
                    "stage {} finishes a transfer of value {} that it has not started",
                    stage.index(), end->value);
        }
      require(inFlight.empty(), "stage {} leaves a transfer unfinished", stage.index());
    }
    for (const auto &[ends, link] : links)
      require(link.sent == link.received,
              "the {} tensors that stage {} sends are not the {} that stage {} receives",
              link.sent.size(), ends.first, link.received.size(), ends.second);
  }

private:
  struct Message {
    uint32_t label = 0;
    c10::ScalarType dtype;
    const hp::Placement *placement;

    bool operator==(const Message &other) const {
      return label == other.label && dtype == other.dtype && *placement == *other.placement;
    }
  };
  struct Link {
    std::vector<Message> sent, received;
  };

  void start(const LoadedStage &stage, const Task &task, const TransferT &transfer) {
    int64_t self = stage.index(), peer = peerOf(transfer, task);
    require(peer >= 0 && peer < std::ssize(plan.tables().stages),
            "stage {} has a transfer with the peer {}, which is no stage", self, peer);
    require(inFlight.insert({transfer.is_send, transfer.value, transfer.label, task.microbatch()})
                .second,
            "stage {} starts a transfer of value {} twice", self, transfer.value);
    const hp::Placement &placement = stage.placementOf(transfer.value);
    // Its local shape could then differ between the two ends.
    for (const hp::Axis &axis : placement.splitAxes())
      require(axis.name != kPipelineAxis, "value {} is both split along {} and transferred",
              transfer.value, axis.name);
    (transfer.is_send ? links[{self, peer}].sent : links[{peer, self}].received)
        .push_back({transfer.label, stage.dtypeOf(transfer.value), &placement});
  }

  const LoadedPlan &plan;
  /// By direction, value, label and micro-batch.
  std::set<std::tuple<bool, uint32_t, uint32_t, uint32_t>> inFlight;
  /// By sender and receiver.
  std::map<std::pair<int64_t, int64_t>, Link> links;
};

} // namespace

void checkPlan(const LoadedPlan &plan) {
  const PlanT &root = plan.tables();
  require(root.version >= 1, "it has no version");
  require(root.target <= Target::MAX, "it is for no known kind of device");
  checkMesh(plan);
  for (uint32_t type = 0; type < root.types.size(); ++type)
    checkType(plan, type);
  for (const auto &input : root.inputs) {
    toScalarType(input->dtype);
    checkShape(input->shape);
  }
  for (const LoadedStage &stage : plan.stages())
    StageChecker(stage).run();
  checkSharedWeights(plan);
  LinkChecker(plan).run();
}

} // namespace hp
