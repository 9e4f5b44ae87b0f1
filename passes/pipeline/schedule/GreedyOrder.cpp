#include "passes/pipeline/schedule/GreedyOrder.h"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <limits>
#include <queue>

namespace hp::schedule {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

class Scheduler {
public:
  Scheduler(const Body &body, int64_t limit, const Policy &policy)
      : body(body), limit(static_cast<double>(limit)), policy(policy), ranks(body.ranks),
        queues(body.stages.size()) {
    timeline.ranks.resize(body.ranks);
    for (std::vector<Job> &jobs : timeline.ranks)
      jobs.reserve(3 * body.chunks() * body.microbatches);
    queues.front().inputs.assign(body.microbatches, 0);
    if (policy.reserves)
      for (const std::vector<int64_t> &own : body.stagesOf)
        capEarlyChunks(own);
  }

  Timeline run() {
    wake(0, 0);
    while (!alarms.empty()) {
      const auto [time, rank] = alarms.top();
      alarms.pop();
      if (time == ranks[rank].alarm) {
        ranks[rank].alarm = kNever;
        decide(rank, time);
      }
    }
    assert(std::ranges::all_of(queues,
                               [&](const Queue &q) { return q.weights == body.microbatches; }));
    return std::move(timeline);
  }

private:
  /// A stage's state.
  struct Queue {
    /// When its inputs and its outputs' gradients arrive, as far as that is known.
    std::vector<double> inputs, gradients;
    /// The jobs that have started, which is also the next micro-batch of each kind.
    int64_t forwards = 0, backwards = 0, weights = 0;
    /// The most micro-batches between their Forward and their Backward.
    double cap = kNever;
  };
  struct Rank {
    double busyUntil = 0, alarm = kNever, held = 0;
    bool forwardWasLast = false;
  };

  /// A stage keeps a micro-batch for a time that grows with the number of stages after it.
  void capEarlyChunks(const std::vector<int64_t> &own) {
    auto lifetime = [&](int64_t stage) {
      return static_cast<double>(std::ssize(queues) - stage) - 0.5;
    };
    double total = 0;
    for (int64_t stage : own)
      total += lifetime(stage) * body.stages[stage].activations;
    for (int64_t stage : own)
      if (stage != own.back())
        queues[stage].cap = std::max(1.0, std::floor(limit * lifetime(stage) / total));
  }

  void wake(int64_t rank, double time) {
    time = std::max(time, ranks[rank].busyUntil);
    if (time < ranks[rank].alarm) {
      ranks[rank].alarm = time;
      alarms.emplace(time, rank);
    }
  }

  /// Younger micro-batches must leave room for the oldest one that has forwards left on the rank.
  /// So the oldest of all can always finish, and the limit causes no deadlock.
  bool hasRoom(int64_t rank, int64_t stage) const {
    const std::vector<int64_t> &own = body.stagesOf[rank];
    const int64_t oldest = queues[own.back()].forwards;
    double needed = ranks[rank].held + body.stages[stage].activations;
    if (queues[stage].forwards != oldest)
      for (int64_t other : own)
        if (queues[other].forwards == oldest)
          needed += body.stages[other].activations;
    return needed <= limit + kActivationSlack;
  }

  /// What a rank could start.
  struct Choices {
    std::optional<Job> forward, backward, weights;
    bool lacksRoom = false;
    /// When the next Forward or Backward can start, if that is later and known.
    double next = kNever;
  };

  Choices choicesOf(int64_t rank, double now) const {
    Choices choices;
    auto offer = [](std::optional<Job> &best, const Job &job) {
      if (!best || job.microbatch < best->microbatch)
        best = job;
    };
    auto offerAt = [&](double arrival, std::optional<Job> &best, const Job &job) {
      if (arrival <= now)
        offer(best, job);
      else
        choices.next = std::min(choices.next, arrival);
    };
    for (int64_t stage : body.stagesOf[rank]) {
      const Queue &queue = queues[stage];
      if (queue.forwards < std::ssize(queue.inputs) &&
          static_cast<double>(queue.forwards - queue.backwards) < queue.cap) {
        const double arrival = queue.inputs[queue.forwards];
        if (hasRoom(rank, stage))
          offerAt(arrival, choices.forward, {Work::Forward, stage, queue.forwards});
        else
          choices.lacksRoom = true;
      }
      if (queue.backwards < std::ssize(queue.gradients))
        offerAt(queue.gradients[queue.backwards], choices.backward,
                {Work::Backward, stage, queue.backwards});
      if (queue.weights < queue.backwards)
        offer(choices.weights, {Work::Weights, stage, queue.weights});
    }
    return choices;
  }

  void decide(int64_t rank, double now) {
    using enum Policy::Preference;
    Choices choices = choicesOf(rank, now);
    if (!choices.forward && choices.lacksRoom && policy.makesRoom)
      choices.forward = choices.weights;
    const bool prefersForward = policy.preference == Forward ||
                                (policy.preference == Alternate && !ranks[rank].forwardWasLast);
    const bool backwardIsEmpty =
        choices.backward && body.stages[choices.backward->stage].backward == 0;
    if (choices.forward && !backwardIsEmpty && (prefersForward || !choices.backward))
      start(rank, *choices.forward, now);
    else if (choices.backward)
      start(rank, *choices.backward, now);
    else if (choices.weights &&
             choices.next - now >= policy.leastGap * body.stages[choices.weights->stage].weights)
      start(rank, *choices.weights, now);
    else
      wake(rank, choices.next);
  }

  void deliver(int64_t stage, std::vector<double> Queue::*kind, double time) {
    (queues[stage].*kind).push_back(time);
    wake(body.stages[stage].rank, time);
  }

  void start(int64_t rank, Job job, double now) {
    const Stage &stage = body.stages[job.stage];
    Queue &queue = queues[job.stage];
    Rank &state = ranks[rank];
    job.start = now;
    if (job.work == Work::Forward) {
      state.busyUntil = job.end = now + stage.forward;
      state.held += stage.activations;
      state.forwardWasLast = true;
      ++queue.forwards;
      if (job.stage + 1 == std::ssize(queues))
        deliver(job.stage, &Queue::gradients, job.end);
      else
        deliver(job.stage + 1, &Queue::inputs, job.end + body.stages[job.stage + 1].transfer);
    } else if (job.work == Work::Backward) {
      state.busyUntil = job.end = now + stage.backward;
      state.forwardWasLast = false;
      ++queue.backwards;
      if (job.stage > 0)
        deliver(job.stage - 1, &Queue::gradients, job.end + stage.transfer);
    } else {
      state.busyUntil = job.end = now + stage.weights;
      state.held -= stage.activations;
      ++queue.weights;
    }
    timeline.ranks[rank].push_back(job);
    // Nothing is gained by putting off an empty job, and it frees memory.
    if (job.work == Work::Backward && stage.weights == 0)
      start(rank, {Work::Weights, job.stage, job.microbatch}, job.end);
    wake(rank, job.end);
  }

  const Body &body;
  const double limit;
  const Policy policy;
  std::vector<Rank> ranks;
  std::vector<Queue> queues;
  /// When a rank next looks for work. Only the entry that matches its `alarm` counts.
  using Alarm = std::pair<double, int64_t>;
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms;
  Timeline timeline;
};

} // namespace

Timeline orderGreedily(const Body &body, int64_t limit, const Policy &policy) {
  return Scheduler(body, limit, policy).run();
}

} // namespace hp::schedule
