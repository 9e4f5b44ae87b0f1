// The named schedules. Their orders depend on the numbers of ranks, chunks and micro-batches only.

#pragma once

#include "passes/pipeline/schedule/Body.h"

namespace hp::schedule {

/// All forwards, then all backwards.
Timeline orderGPipe(const Body &body);

/// After a warm-up, one forward and one backward in turn. With several chunks, which must be in a
/// loop, this is Megatron's interleaved schedule.
Timeline order1F1B(const Body &body);

/// 1F1B with a split backward: on rank r, the Weights trail the Backwards by r.
Timeline orderZBH1(const Body &body);

/// The V-shaped schedule of Qi et al., "Zero Bubble Pipeline Parallelism". For two chunks in a V.
Timeline orderZBV(const Body &body);

} // namespace hp::schedule
