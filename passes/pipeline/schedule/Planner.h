// Chooses a pipeline's cuts, chunks and order from predicted costs. Plain C++.

#pragma once

#include "passes/pipeline/schedule/Timeline.h"

#include <optional>
#include <string>

namespace hp::schedule {

/// A stretch of the model between two places where it may be cut. For one micro-batch.
struct Segment {
  /// In seconds. `backward` is without `weights`.
  double forward = 0, backward = 0, weights = 0;
  /// What the forward keeps for the backward.
  double activationBytes = 0;
  /// The seconds that a cut before it adds, for each direction.
  double transfer = 0;
};

enum class Sharing : uint8_t { All, First };
enum class BlockBackward : uint8_t { Recompute, Owner };

/// The block of MPipe Transpose, which precedes the segments.
struct Block {
  /// Seconds for one micro-batch. `transfer` is for its output, or that output's gradient.
  double forward = 0, backward = 0, transfer = 0;
  /// Seconds to send its trained parameters, or their gradients, to one other rank.
  double broadcast = 0;
  /// Otherwise it has no Recompute and no TransposedBackward.
  bool isTrained = false;
  /// What is left open is chosen by predicted time.
  std::optional<Sharing> sharing;
  std::optional<BlockBackward> backwardBy;
};

struct Request {
  int64_t ranks = 1, microbatches = 1;
  /// "gpipe", "1f1b", "interleaved", "zb-h1", "zbv" or "auto".
  std::string schedule = "auto";
  /// Stages for each rank; by default the schedule's usual number, or the best for "auto".
  std::optional<int64_t> chunks;
  /// The micro-batches whose activations a rank may hold. By default `ranks` for "auto", and what
  /// they need for the other schedules.
  std::optional<int64_t> activationLimit;
  std::vector<Segment> segments;
  /// The segments that begin stages 1, 2, ...; empty to balance the stages.
  std::vector<size_t> cuts;
  std::optional<Block> block;
  /// Without `cuts`: gives each stage the same number of segments, instead of balancing them.
  bool cutsEvenly = false;
};

struct Pipeline {
  /// The one that was asked for, or what "auto" found, as in "auto (v, 2 chunks)".
  std::string schedule;
  /// As in the request. There is one more stage than cuts.
  std::vector<size_t> cuts;
  Timeline timeline;
  /// With the block's options all chosen.
  std::optional<Block> block;
  /// The predicted step, with the block's broadcast and sum.
  double seconds = 0;
  /// The best prediction with the block as an ordinary first segment; 0 without a block.
  double untransposedSeconds = 0;
};

/// Throws std::invalid_argument, with a message for the user, if the request cannot be met.
Pipeline planPipeline(const Request &request);

/// The same request with its block, if it has one, as the beginning of stage 0.
Request withoutTransposing(Request request);

/// The stages for each rank that `schedule` has unless told otherwise; nothing for "auto".
std::optional<int64_t> usualChunks(const std::string &schedule);

/// The most stages for each rank that "auto" tries by itself.
inline constexpr int64_t kMostChunks = 4;

} // namespace hp::schedule
