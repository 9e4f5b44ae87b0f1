#include "runtime/state/State.h"

#include "runtime/executor/Values.h"
#include "runtime/state/Shard.h"

#include <algorithm>

namespace hp {
namespace {

bool isFirstReplica(const Placement &placement, const Mesh &shards, const Coordinates &at) {
  return std::ranges::all_of(at, [&](const auto &coordinate) {
    const auto &[axis, index] = coordinate;
    return index == 0 || placement.uses(axis) || shards.find(axis);
  });
}

/// `value` is laid out as the bucket's shard is.
void addMembers(const LoadedPlan &plan, const plan::BucketT &bucket, uint32_t value,
                const Coordinates &at, std::vector<StateTensor> &tensors) {
  Mesh shards{plan::decode(bucket.shard_axes)};
  for (const auto &member : bucket.members) {
    const Placement &placement = plan.placementOfType(member->type);
    Shard shard = shardOf(plan, bucket, *member, at);
    tensors.push_back({{member->names.front(), plan.dtypeOf(value), placement.shape()},
                       member->names,
                       placement,
                       shard.held,
                       value,
                       shard.offset,
                       isFirstReplica(placement, shards, at)});
  }
}

} // namespace

std::byte *StateTensor::dataIn(const Values &values) const {
  return static_cast<std::byte *>(values.rowMajor(value).data_ptr()) +
         offset * c10::elementSize(dtype);
}

std::vector<StateTensor> weightsOf(const LoadedPlan &plan, const Coordinates &at) {
  std::vector<StateTensor> tensors;
  for (const auto &bucket : plan.stage().buckets)
    addMembers(plan, *bucket, bucket->value, at, tensors);
  for (const auto &buffer : plan.stage().buffers) {
    if (!buffer->persistent)
      continue;
    const Placement &placement = plan.placementOf(buffer->value);
    tensors.push_back({{buffer->names.front(), plan.dtypeOf(buffer->value), placement.shape()},
                       buffer->names,
                       placement,
                       {0, placement.localElements()},
                       buffer->value,
                       0,
                       isFirstReplica(placement, {}, at)});
  }
  return tensors;
}

std::vector<StateTensor> gradientsOf(const LoadedPlan &plan, const Coordinates &at) {
  std::vector<StateTensor> tensors;
  for (const plan::AdamWT *update : plan.updates())
    addMembers(plan, *plan.stage().buckets[update->bucket], update->gradient, at, tensors);
  return tensors;
}

} // namespace hp
