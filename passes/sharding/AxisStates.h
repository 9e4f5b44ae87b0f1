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

/// The part of a tensor that one coordinate holds.
inline double shareOf(const AxisState &state, const Axis &axis) {
  return isSplit(state) ? 1 / static_cast<double>(axis.size) : 1;
}

/// What the change sends, where an all-gather of the tensor counts 1.
inline double trafficOf(const AxisState &from, const AxisState &to, const Axis &axis) {
  if (isLocalChange(from, to))
    return 0;
  if (isPartial(from))
    return isSplit(to) ? 1 : 2;
  return shareOf(to, axis);
}

inline bool crossesMicrobatches(const Placement &from, const Placement &to) {
  return !isLocalChange(from.along(kTimeAxis), to.along(kTimeAxis));
}

} // namespace hp
