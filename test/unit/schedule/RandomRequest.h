// Seeded requests for every schedule, with ties, empty jobs and all options of the block.

#pragma once

#include "passes/pipeline/schedule/Planner.h"

#include <array>
#include <random>

namespace hp::schedule {

class Dice {
public:
  explicit Dice(int seed) : engine(seed) {}

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine() % static_cast<uint64_t>(most - least + 1));
  }
  bool oneIn(int64_t count) { return between(1, count) == 1; }

private:
  std::mt19937_64 engine;
};

inline Request randomRequest(Dice &dice) {
  constexpr std::array kSchedules = {"gpipe", "1f1b", "interleaved", "zb-h1", "zbv", "auto"};
  Request request{.ranks = dice.between(1, 6), .microbatches = dice.between(1, 15)};
  request.schedule = kSchedules.at(dice.between(0, kSchedules.size() - 1));
  if (request.schedule != "1f1b" && request.schedule != "zbv" && dice.oneIn(2))
    request.chunks = dice.between(1, 4);
  if (request.schedule == "auto" && dice.oneIn(2))
    request.activationLimit = dice.between(1, 2 * request.ranks);

  // Small whole numbers make ties and empty jobs common.
  const int64_t steps = dice.oneIn(2) ? dice.between(1, 2) : 1000;
  auto cost = [&] {
    return static_cast<double>(dice.between(0, steps)) / static_cast<double>(steps);
  };
  const bool hasDelays = dice.oneIn(2);
  const int64_t count = request.ranks * request.chunks.value_or(2) + dice.between(0, 6);
  const int64_t frozen = dice.oneIn(3) ? dice.between(0, count) : 0;
  for (int64_t i = 0; i < count; ++i) {
    Segment &segment = request.segments.emplace_back(Segment{.forward = cost()});
    segment.backward = i > frozen ? cost() : 0;
    segment.weights = i >= frozen ? cost() : 0;
    segment.activationBytes = i >= frozen ? 1000 * cost() : 0;
    segment.transfer = hasDelays ? cost() : 0;
  }
  if (dice.oneIn(2)) {
    Block &block = request.block.emplace(Block{.forward = 4 * cost(), .isTrained = !dice.oneIn(3)});
    block.backward = block.isTrained ? 4 * cost() : 0;
    block.transfer = hasDelays ? cost() : 0;
    block.broadcast = cost();
    if (!dice.oneIn(4))
      block.sharing = dice.oneIn(2) ? Sharing::All : Sharing::First;
    if (!dice.oneIn(4))
      block.backwardBy = dice.oneIn(2) ? BlockBackward::Owner : BlockBackward::Recompute;
  }
  return request;
}

} // namespace hp::schedule
