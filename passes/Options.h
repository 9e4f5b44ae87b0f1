// What a user can ask of the compiler.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hp {

inline constexpr int64_t kDefaultBucketBytes = int64_t{64} << 20;

struct CompileOptions {
  std::string mesh = "dp=1";
  int64_t microbatches = 1;
  /// "GLOB=AXIS:shard(D)" or "GLOB=AXIS:replicate".
  std::vector<std::string> pins;
  bool strict = false;
  bool explain = false;
  bool keepGathered = false;
  int64_t bucketBytes = kDefaultBucketBytes;
  /// Nothing is written for an empty path.
  std::string planPath, reportPath;
};

} // namespace hp
