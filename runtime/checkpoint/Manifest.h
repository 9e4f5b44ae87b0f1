// The file that commits a checkpoint, and says where each element lies. docs/checkpoints.md
// describes it.

#pragma once

#include "runtime/Error.h"
#include "runtime/checkpoint/Crc32.h"

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace hp::checkpoint {

inline constexpr int64_t kVersion = 1;

/// How far a job has come.
struct Position {
  int64_t step = 0;
  /// Of those steps, the ones that changed nothing.
  int64_t skippedSteps = 0;
  /// Taken from the data, over all epochs.
  int64_t samples = 0;
};

/// `count` runs of `length` elements of a whole, row-major tensor. They begin `stride` apart.
struct Runs {
  int64_t start = 0, length = 0, count = 1, stride = 0;
};

/// Which elements of one tensor a file holds, end to end, in rising order.
class Part {
public:
  /// Takes the next run, which begins after all before it.
  void append(int64_t start, int64_t length);
  int64_t elements() const;

  std::vector<Runs> runs;
};

struct RankFile {
  std::string name;
  int64_t bytes = 0;
  uint32_t checksum = 0;
  /// By the names of the tensors.
  std::map<std::string, Part> parts;

  std::string toJson() const;
  static RankFile fromJson(std::string_view text);
};

struct WholeTensor {
  /// "float32"
  std::string dtype;
  std::vector<int64_t> shape;

  bool operator==(const WholeTensor &) const = default;
};

/// Not damage, so no reason to skip the checkpoint.
class NewerFormat : public Error {
public:
  using Error::Error;
};

struct Manifest {
  Position position;
  /// The flags that shape the training: {"--seed", "0"}.
  std::map<std::string, std::string> settings;
  std::map<std::string, WholeTensor> tensors;
  std::vector<RankFile> files;

  std::string toJson() const;
  /// Throws hp::Error, naming the file, unless it is whole, names only files beside it, and has
  /// parts that lie within their tensors and add up to them.
  static Manifest read(const std::filesystem::path &path);
};

} // namespace hp::checkpoint
