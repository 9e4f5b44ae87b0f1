// What both targets need to know of a kernel's nests, before any code is made.

#pragma once

#include "passes/fusion/Kernel.h"

namespace hp::fusion {

/// Whether every value has a type that registers hold, and every reduction is of float32.
bool hasSupportedTypes(const Kernel &kernel);

/// Joins nests of equal sizes, so that the halves of a concatenation take one pass over memory.
std::vector<Nest> joinNests(llvm::ArrayRef<Nest> nests);

inline bool isReduction(const Node &node) {
  return node.kind == Node::Kind::Sum || node.kind == Node::Kind::Max;
}
inline bool isAccess(const Node &node) {
  return node.kind == Node::Kind::Load || node.kind == Node::Kind::Store;
}

/// The number of rows: the product of all sizes but the innermost.
int64_t rowsOf(const Nest &nest);

/// How far a node's position moves from one column to the next; 0 if it has no position.
int64_t stepOf(const Node &node, const Nest &nest);

/// Whether a row must stay in one piece, as it is reduced or has a result of its own.
bool needsWholeRows(const Nest &nest);

} // namespace hp::fusion
