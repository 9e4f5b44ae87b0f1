// What a user can ask of the compiler.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hp {

inline constexpr int64_t kDefaultBucketBytes = int64_t{64} << 20;

struct CompileOptions {
  std::string mesh = "dp=1";
  std::string target = "cpu";
  /// Empty computes in the export's own types.
  std::string paramDtype;
  std::string reduceDtype = "f32";
  int64_t microbatches = 1;
  /// "GLOB=AXIS:shard(D)" or "GLOB=AXIS:replicate".
  std::vector<std::string> pins;
  bool strict = false;
  bool explain = false;
  std::string schedule = "auto";
  /// 0 leaves it open.
  int64_t chunks = 0;
  std::vector<std::string> split, transpose;
  /// Empty leaves them open.
  std::string transposeShare, transposeBackward;
  /// "none", "block" or "auto". Empty is "auto" under a memory limit, and otherwise "none".
  std::string recompute;
  /// Bytes for each rank; 0 is no limit.
  int64_t memoryLimit = 0;
  bool keepGathered = false;
  bool noFuse = false;
  int64_t bucketBytes = kDefaultBucketBytes;
  /// Nothing is written for an empty path.
  std::string planPath, reportPath;
};

} // namespace hp
