// Divides the forward into regions, each of which is recomputed on its own. What leaves a region is
// never recomputed, so the backward holds the values of about one region at a time.

#pragma once

#include "passes/pipeline/Tasks.h"

namespace hp {

struct ForwardRegion {
  /// In order, and without views.
  llvm::SmallVector<mlir::Operation *> ops;
  /// That of all its ops, in a pipeline.
  std::optional<Task> task;
};

class ForwardRegions {
public:
  /// With `onlyBlocks`, a region for each repeated block, or for each stage's part of it.
  /// Otherwise they cover the forward: neighbours are joined while they save no more than the
  /// square-root rule allows.
  ForwardRegions(mlir::func::FuncOp step, LossOp loss, bool onlyBlocks);

  const std::vector<ForwardRegion> &all() const { return regions; }

  /// Whether running the op again is exact, and can save memory.
  bool canRepeat(mlir::Operation *op) const;
  /// Whether the backward of `value`'s own stage makes this read, and so could read a copy.
  bool isBackwardRead(mlir::Value value, mlir::OpOperand *read) const;
  /// Whether anything reads it but its region and that backward.
  bool leaves(mlir::Value value) const;
  /// The bytes of its results that the backward reads.
  int64_t savedBytesOf(mlir::Operation *op) const;

private:
  void joinNeighbours();

  LossOp loss;
  std::vector<ForwardRegion> regions;
  llvm::DenseMap<mlir::Operation *, size_t> numbers;
  llvm::DenseSet<mlir::Operation *> inBlocks;
};

} // namespace hp
