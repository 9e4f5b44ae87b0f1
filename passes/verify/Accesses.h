// Which bytes a rank's instructions read and write. A view counts as all of its root.

#pragma once

#include "passes/verify/ByteMap.h"
#include "passes/verify/Program.h"

namespace hp::verify {

enum class Use : uint8_t {
  Read,
  Write,
  /// Reads, then writes.
  Update,
  /// Writes the first time that it runs in a step, and updates from then on.
  Accumulate,
};

struct Access {
  /// As in the plan: 0 for the arena. `bytes` are relative to it, and never empty.
  uint32_t frame = 0;
  Bytes bytes;
  Use use = Use::Read;
};

/// What a whole function does to the arena, or to one frame.
struct Footprint {
  uint32_t frame = 0;
  ByteMap<bool> touched, written;
  /// `inherited` covers all that it reads before it has written it, and perhaps more.
  std::vector<Bytes> inherited, writes;
};

struct FunctionAccesses {
  /// Each instruction's reads come before its writes.
  std::vector<std::vector<Access>> instructions;
  std::vector<Footprint> footprints;
};

struct RankAccesses {
  /// Throws std::invalid_argument if a value lies outside its frame, or a frame outside the arena.
  explicit RankAccesses(const Rank &rank);

  std::vector<FunctionAccesses> functions;
  /// The parts of the arena that outlive the step: its state and its results.
  std::vector<Bytes> kept;
};

} // namespace hp::verify
