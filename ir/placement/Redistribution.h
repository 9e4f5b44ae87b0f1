// The cheapest way from one placement to another, as a sequence of single collectives.

#pragma once

#include "ir/placement/Placement.h"

namespace hp {

/// What a step does to each of its axes. All other axes stay as they are.
enum class StepKind : uint8_t {
  /// Replicated to split. Local.
  Slice,
  /// Replicated or split to partial. Local: what a rank does not own becomes the identity.
  MakePartial,
  /// Split to replicated.
  AllGather,
  /// Split to another split.
  AllToAll,
  /// Partial to split.
  ReduceScatter,
  /// Partial to replicated.
  AllReduce,
};

/// "slice", "make_partial", "all_gather", "all_to_all", "reduce_scatter" or "all_reduce".
std::string_view nameOf(StepKind kind);
bool communicates(StepKind kind);

struct Step {
  StepKind kind = StepKind::Slice;
  /// Their row-major order is the order of the group's members.
  std::vector<Axis> axes;
  Placement from, to;

  /// Says why the placements do not fit the kind and the axes, if they do not.
  std::optional<std::string> check() const;
  /// The number of ranks in a group.
  int64_t groupSize() const;
  /// The elements of one member's block in the collective; all of them in an all-reduce. Where
  /// shards are uneven, the smaller ones are padded to this.
  int64_t blockElements() const;
  /// The elements that the busiest rank sends, under the ring algorithms' count.
  int64_t sentElements() const;
  /// Whether the collective can work on the contiguous local tensors as they are, on every rank.
  /// Local steps are direct.
  bool isDirect() const;
  /// The elements of scratch memory that a rank needs until the step ends; 0 if it is direct.
  int64_t scratchElements() const;
};

/// Both placements have the same shape. Empty if they are equal.
///
/// Each axis reaches its new state at once or by way of replication, in the order and the groups
/// that send the fewest elements. An axis whose state does not change is in no step. The time axis
/// is only in local steps, provided that it starts replicated, or goes from split to partial.
std::vector<Step> planRedistribution(const Placement &from, const Placement &to);

} // namespace hp
