// Checks whose failure every member of a mesh reports in the same words, so that none is left
// waiting in the next collective. Both are collective, and throw hp::Error.

#pragma once

#include "runtime/dtensor/DeviceMesh.h"

namespace hp::dtensor {

/// Every member's texts, or nothing at all if none has any.
std::vector<std::vector<std::string>> gatherTexts(const DeviceMesh &mesh,
                                                  const std::vector<std::string> &own);

/// Something that must be the same on all members: {"dtype", "float32"}.
struct Fact {
  std::string name;
  std::string value;
};

/// Lists, under `heading`, the facts that differ, with each value and the ranks that have it. All
/// members give the same names in the same order.
void requireSameFacts(const DeviceMesh &mesh, const std::vector<Fact> &facts,
                      const std::string &heading);

/// Lists, under `heading`, the members' flaws and the ranks that have each, if there are any.
void requireNoFlaws(const DeviceMesh &mesh, const std::vector<std::string> &flaws,
                    const std::string &heading);

} // namespace hp::dtensor
