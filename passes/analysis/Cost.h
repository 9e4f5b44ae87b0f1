// What ops cost on the rank with the largest shards.

#pragma once

#include "passes/analysis/Step.h"

namespace hp {

/// Of matrix products, convolutions and attention, two to a multiply-add; 0 for any other op.
double flopsOf(mlir::Operation *op);
/// Of the whole call, whatever its placements.
double globalFlopsOf(AtenOp call);

/// The bytes that the busiest rank sends.
int64_t sentBytesOf(StartOp start);

/// Nominal speeds of one rank. None is measured.
struct Speeds {
  /// Those of the function's target.
  static const Speeds &of(mlir::func::FuncOp step);

  /// Where the figures come from, for the report.
  llvm::StringRef source;
  double flopsPerSecond = 0;
  /// With operands of 16 bits.
  double narrowFlopsPerSecond = 0;
  double memoryBytesPerSecond = 0;
  double linkBytesPerSecond = 0;
  double secondsPerOp = 0;
  double secondsPerCollective = 0;
};

double secondsToSend(int64_t bytes, const Speeds &speeds);
double secondsOf(mlir::Operation *op, const Speeds &speeds);

} // namespace hp
