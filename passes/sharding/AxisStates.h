// Which changes of placement take communication.

#pragma once

#include "ir/placement/Placement.h"

namespace hp {

inline bool isReplicated(const AxisState &state) {
  return std::holds_alternative<Replicated>(state);
}
inline bool isSplit(const AxisState &state) { return std::holds_alternative<Split>(state); }
inline bool isPartial(const AxisState &state) { return std::holds_alternative<Partial>(state); }

/// Whether each coordinate can make the change from what it holds.
inline bool isLocalChange(const AxisState &from, const AxisState &to) {
  return from == to || isReplicated(from) || (isSplit(from) && isPartial(to));
}

inline bool crossesMicrobatches(const Placement &from, const Placement &to) {
  return !isLocalChange(from.along(kTimeAxis), to.along(kTimeAxis));
}

} // namespace hp
