// Divides a step into segments: the stretches between the places where a pipeline may cut it.

#pragma once

#include "passes/pipeline/Tasks.h"
#include "passes/pipeline/schedule/Planner.h"

namespace hp {

struct Segmentation {
  struct Position {
    /// kBlock for the transposed block.
    int64_t segment = 0;
    /// Forward, Backward or Weights.
    Work work = Work::Forward;
  };

  /// Of the ops that get a task.
  llvm::DenseMap<mlir::Operation *, Position> positions;
  std::vector<schedule::Segment> segments;
  /// The first op of each segment.
  std::vector<mlir::Operation *> firstOps;
  /// The segments that the modules of `--split` begin.
  std::vector<size_t> cuts;
  schedule::Block block;
};

/// The name in `--transpose` for a block that only loads the data.
inline constexpr llvm::StringLiteral kEmptyBlock = "inputs";

/// There are at least `stages` segments if the model allows. Fails with a message.
std::optional<Segmentation> findSegments(mlir::func::FuncOp step, int64_t stages,
                                         llvm::ArrayRef<std::string> split,
                                         llvm::ArrayRef<std::string> transposed);

} // namespace hp
