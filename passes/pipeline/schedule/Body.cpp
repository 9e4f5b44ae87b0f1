#include "passes/pipeline/schedule/Body.h"

#include <algorithm>

namespace hp::schedule {

int64_t rankOf(int64_t stage, int64_t ranks, Layout layout) {
  const bool returns = layout == Layout::V && stage / ranks % 2 == 1;
  return returns ? ranks - 1 - stage % ranks : stage % ranks;
}

Body::Body(const Request &request, const std::vector<size_t> &cuts, Layout layout)
    : ranks(request.ranks), microbatches(request.microbatches), stages(cuts.size() + 1),
      stagesOf(ranks) {
  for (int64_t index = 0; index < std::ssize(stages); ++index) {
    const size_t begin = index == 0 ? 0 : cuts[index - 1];
    const size_t end = index == std::ssize(cuts) ? request.segments.size() : cuts[index];
    Stage &stage = stages[index];
    stage.rank = rankOf(index, ranks, layout);
    stagesOf[stage.rank].push_back(index);
    if (index > 0 && stages[index - 1].rank != stage.rank)
      stage.transfer = request.segments[begin].transfer;
    for (size_t i = begin; i < end; ++i) {
      const Segment &segment = request.segments[i];
      stage.forward += segment.forward;
      stage.backward += segment.backward;
      stage.weights += segment.weights;
      stage.activations += segment.activationBytes;
    }
  }
  for (const std::vector<int64_t> &own : stagesOf) {
    double bytes = 0;
    for (int64_t index : own)
      bytes += stages[index].activations;
    // A rank that keeps nothing is limited too, or its outputs would pile up on the next one.
    for (int64_t index : own)
      stages[index].activations =
          bytes > 0 ? stages[index].activations / bytes : 1 / static_cast<double>(own.size());
  }
}

double Body::leastSeconds(const std::vector<double> &otherWork) const {
  double least = 0, arrival = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    double work = 0;
    for (int64_t index : stagesOf[rank])
      work += stages[index].forward + stages[index].backward + stages[index].weights;
    arrival += stages[rank].transfer;
    // The other work may fill the wait for the first micro-batch.
    const double other = otherWork.empty() ? 0 : otherWork[rank];
    const auto count = static_cast<double>(microbatches);
    least = std::max(least, std::max(arrival, count * other) + count * work);
    arrival += stages[rank].forward;
  }
  return least;
}

double Body::peakActivations(const Timeline &timeline) const {
  const Work last = splitsBackward(timeline) ? Work::Weights : Work::Backward;
  double peak = 0;
  for (const std::vector<Job> &jobs : timeline.ranks) {
    double held = 0;
    for (const Job &job : jobs) {
      if (job.work == Work::Forward)
        held += stages[job.stage].activations;
      else if (job.work == last)
        held -= stages[job.stage].activations;
      peak = std::max(peak, held);
    }
  }
  return peak;
}

bool splitsBackward(const Timeline &timeline) {
  return std::ranges::any_of(timeline.ranks.front(),
                             [](const Job &job) { return job.work == Work::Weights; });
}

} // namespace hp::schedule
