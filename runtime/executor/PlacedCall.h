// Runs a call so that its results end up in their planned memory, if possible without a copy.
//
// An out= kernel writes them there. On the CPU, any other op is offered that memory when it
// allocates. Neither is taken on trust: a result that lies elsewhere, or has other strides, is
// copied into place.

#pragma once

#include "runtime/executor/BoundCall.h"
#include "runtime/memory/Allocator.h"

namespace hp {

class PlacedCall {
public:
  PlacedCall(const plan::CallT &table, const Values &values);

  /// Needs a PoolScope. Returns how many results it had to copy.
  int run();

private:
  int runOut();
  int runFunctional();
  void locateBlocks();
  bool isInPlace(const at::Tensor &result, size_t index) const;
  int settle(std::vector<at::Tensor> results) const;

  BoundCall call;
  /// The planned tensors; undefined where a result is unwanted.
  std::vector<at::Tensor> targets;
  /// Stand-ins for the targets that an out= kernel is free to restride. Empty without one.
  std::vector<at::Tensor> outs;
  /// One for each target, of no bytes if it may not be offered.
  std::vector<OfferedBlock> blocks;
  bool hasWork = false;
  /// It only changes the dtype, as a copy does.
  bool isCast = false;
  /// Our own matrix product may take it.
  bool isProduct = false;
};

} // namespace hp
