// Frames: the memory of values that pass from one task of a pipeline to another.
//
// Values that the same tasks write and read share a frame. The frame has an instance for each slot,
// which is live from the first of those tasks in the schedule to the last.

#pragma once

#include "passes/memory/Lifetimes.h"
#include "passes/memory/Packing.h"

namespace hp {

/// By slot. Their `bytes` are 0.
inline std::map<int64_t, PackingItem> instancesOf(const std::set<int64_t> &tasks,
                                                  llvm::ArrayRef<ScheduleEntry> schedule) {
  std::map<int64_t, PackingItem> instances;
  for (auto [position, entry] : llvm::enumerate(schedule)) {
    const auto time = static_cast<int64_t>(position);
    if (tasks.contains(entry.task))
      instances.try_emplace(entry.slot, PackingItem{0, time}).first->second.end = time;
  }
  return instances;
}

} // namespace hp
