// What ops cost on the rank with the largest shards.

#pragma once

#include "ir/dialect/Ops.h"

namespace hp {

/// Of matrix products, convolutions and attention, two to a multiply-add; 0 for any other op.
double flopsOf(mlir::Operation *op);
/// Of the whole call, whatever its placements.
double globalFlopsOf(AtenOp call);

/// The bytes that the busiest rank sends.
int64_t sentBytesOf(StartOp start);

/// Round figures for one core of a server CPU, and for shared memory between two.
struct Speeds {
  double flopsPerSecond = 5e10;
  double memoryBytesPerSecond = 2e10;
  double linkBytesPerSecond = 5e9;
  double secondsPerOp = 2e-6;
  double secondsPerCollective = 2e-5;
};

double secondsToSend(int64_t bytes, const Speeds &speeds);
double secondsOf(mlir::Operation *op, const Speeds &speeds);

} // namespace hp
