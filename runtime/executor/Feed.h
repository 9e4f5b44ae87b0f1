// Brings a rank's part of each batch to its GPU, while the step before is still running there.
//
// The parts lie end to end in pinned memory, and go up in one copy on a stream of their own. Odd
// and even steps have separate memory. The plan's loads then copy within the GPU.

#pragma once

#include "runtime/executor/InputSource.h"
#include "runtime/executor/Values.h"

#include <c10/core/Event.h>

#include <array>

namespace hp {

class Feed {
public:
  /// `values` lie on a GPU, and must outlive it.
  explicit Feed(const Values &values);

  /// Reads the batch of `step`, and starts its upload.
  void prefetch(const InputSource &source, int64_t step);
  /// Makes the compute stream wait for the batch of `step`, and first reads it if nobody has.
  void begin(const InputSource &source, int64_t step);
  void load(const plan::LoadInputT &table, uint32_t microbatch) const;
  /// After the step's last load.
  void end();

private:
  /// An input, one of the plan's types, and a micro-batch.
  using PartName = std::tuple<uint32_t, uint32_t, uint32_t>;
  struct Slot {
    at::Tensor pinned, uploaded;
    c10::Event isFilled{c10::kCUDA}, isFree{c10::kCUDA};
    /// Whose batch waits here; 0 if none does.
    int64_t step = 0;
  };

  PartName nameOf(const plan::LoadInputT &table, uint32_t microbatch) const;

  const Values &values;
  c10::Stream uploads;
  std::map<PartName, int64_t> offsets;
  std::array<Slot, 2> slots;
  Slot *current = nullptr;
};

} // namespace hp
