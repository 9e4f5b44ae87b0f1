#include "runtime/executor/Feed.h"

#include "runtime/device/Device.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

namespace hp {

Feed::Feed(const Values &values) : values(values), uploads(sideStream(values.device())) {
  const plan::StageT &stage = values.stage().tables();
  int64_t bytes = 0;
  for (const plan::Task &task : stage.schedule)
    for (const auto &instruction : stage.functions[task.function()]->instructions)
      if (const plan::LoadInputT *table = instruction->operation.AsLoadInput();
          table && offsets.try_emplace(nameOf(*table, task.microbatch()), bytes).second) {
        bytes += static_cast<int64_t>(values[table->result].nbytes());
        bytes += -bytes & (plan::kAlignment - 1);
      }
  for (Slot &slot : slots) {
    at::TensorOptions options(c10::kByte);
    slot.pinned = at::empty({bytes}, options.pinned_memory(true));
    slot.uploaded = at::empty({bytes}, options.device(values.device()));
    // The allocator orders the reuse of memory only on the stream that asked for it.
    slot.isFree.record(computeStream(values.device()));
    c10::impl::VirtualGuardImpl(c10::kCUDA)
        .recordDataPtrOnStream(slot.uploaded.storage().data_ptr(), uploads);
  }
}

Feed::PartName Feed::nameOf(const plan::LoadInputT &table, uint32_t microbatch) const {
  return {table.input, values.stage().tables().values[table.result]->type, microbatch};
}

void Feed::prefetch(const InputSource &source, int64_t step) {
  Slot &slot = slots[step % 2];
  // Only a caller that runs two steps ahead of the GPU ever waits here.
  if (!slot.isFilled.query())
    slot.isFilled.synchronize();
  Coordinates at = values.coordinates();
  for (const auto &[name, offset] : offsets) {
    const auto &[input, type, microbatch] = name;
    at[std::string(kTimeAxis)] = microbatch;
    source.read(input, step, values.stage().plan().placementOfType(type), at,
                slot.pinned.data_ptr<uint8_t>() + offset);
  }
  uploads.wait(slot.isFree);
  c10::StreamGuard guard(uploads);
  slot.uploaded.copy_(slot.pinned, /*non_blocking=*/true);
  slot.isFilled.record(uploads);
  slot.step = step;
}

void Feed::begin(const InputSource &source, int64_t step) {
  current = &slots[step % 2];
  if (current->step != step)
    prefetch(source, step);
  current->step = 0;
  computeStream(values.device()).wait(current->isFilled);
}

void Feed::load(const plan::LoadInputT &table, uint32_t microbatch) const {
  const at::Tensor &result = values[table.result];
  const uint8_t *part =
      current->uploaded.const_data_ptr<uint8_t>() + offsets.at(nameOf(table, microbatch));
  result.copy_(tensorAt(part, result.device(), result.scalar_type(), result.sizes()));
}

void Feed::end() { current->isFree.record(computeStream(values.device())); }

} // namespace hp
