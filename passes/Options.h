// What a user can ask of the compiler.

#pragma once

#include <cstdint>
#include <string>

namespace hp {

inline constexpr int64_t kDefaultBucketBytes = int64_t{64} << 20;

struct CompileOptions {
  std::string mesh = "dp=1";
  int64_t microbatches = 1;
  bool strict = false;
  bool keepGathered = false;
  int64_t bucketBytes = kDefaultBucketBytes;
  /// Nothing is written for an empty path.
  std::string planPath, reportPath;
};

} // namespace hp
