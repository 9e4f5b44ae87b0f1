#include "runtime/train/Training.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/comm/World.h"
#include "runtime/executor/BoundCall.h"
#include "runtime/executor/Executor.h"
#include "runtime/launch/Cores.h"
#include "runtime/launch/Launcher.h"
#include "runtime/launch/Store.h"
#include "runtime/train/Job.h"
#include "runtime/train/Progress.h"

#include <ATen/Parallel.h>

#include <format>
#include <iostream>

namespace hp {
namespace {

using Clock = std::chrono::steady_clock;

std::chrono::milliseconds timeoutOf(const TrainingOptions &options) {
  return std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
}

/// It returns only once all ranks have ended the step, which is what `seconds` measures.
int64_t peakBytesOfAllRanks(World &world) {
  int64_t bytes = peakResidentBytes();
  Communicator &all = world.everyone();
  all.wait(all.allReduce(&bytes, &bytes, 1, c10::kLong, Reduction::Max, hostStream()),
           hostStream());
  return bytes;
}

Progress startProgress(const Job &job) {
  const Mesh &mesh = job.plan.mesh();
  std::cerr << std::format("training on {} rank{} ({}), each with {} thread{} and an arena of {}\n",
                           mesh.worldSize(), mesh.worldSize() == 1 ? "" : "s", mesh.str(),
                           at::get_num_threads(), at::get_num_threads() == 1 ? "" : "s",
                           formatBytes(static_cast<double>(job.plan.stage().arena_bytes)));
  if (!job.data.unusedNames().empty())
    std::cerr << std::format("note: {} holds '{}', which the plan does not take as an input\n",
                             job.options.data.string(), formatList(job.data.unusedNames(), "', '"));
  int64_t tokens = job.data.batchTokens();
  return {job.options.steps, tokens != 0 ? tokens : job.data.batchSamples(),
          tokens != 0 ? "tokens" : "samples", job.options.metrics};
}

void train(const Job &job, World &world) {
  const TrainingOptions &options = job.options;
  Executor executor(job.plan, world);
  const Values &values = executor.values();
  job.weights.load(values);
  std::optional<Progress> progress;
  if (world.rank() == 0)
    progress = startProgress(job);
  world.barrier();

  StepSettings settings{options.seed, options.optimizer, options.clip, job.undecayed,
                        options.poison};
  Clock::time_point previousEnd = Clock::now();
  for (int64_t step = 1; step <= options.steps; ++step) {
    settings.optimizer.step = step;
    settings.optimizer.learningRate = options.rate.at(step, options.steps);
    StepResult result = executor.step(job.data, settings);
    if (step == 1 && !options.dumpGrads.empty())
      saveWhole(gradientsOf(job.plan, world.coordinates()), values, world, options.dumpGrads);
    int64_t peakBytes = peakBytesOfAllRanks(world);
    Clock::time_point end = Clock::now();
    std::chrono::duration<double> elapsed = end - std::exchange(previousEnd, end);
    if (progress)
      progress->record({step, result.loss, result.gradientNorm, settings.optimizer.learningRate,
                        elapsed.count(), peakBytes});
  }

  if (!options.save.empty()) {
    saveWhole(weightsOf(job.plan, world.coordinates()), values, world, options.save / kWeightsFile);
    if (world.rank() == 0) {
      copyModelFiles(options.weights, options.save);
      std::cerr << std::format("saved the weights in {}\n", options.save.string());
    }
  }
  world.barrier();
}

void runRank(const Job &job, const Seat &seat, const Abort &abort) {
  // Outside the try block, so that the connections are still open when a failure is reported.
  c10::intrusive_ptr<c10d::Store> store;
  std::optional<World> world;
  try {
    retainFreedMemory();
    claimCores(seat, job.options.threads);
    std::chrono::milliseconds timeout = timeoutOf(job.options);
    if (seat.worldSize > 1) {
      store = joinStore(seat, timeout);
      agree(*store, seat, job.terms());
    }
    train(job, world.emplace(job.plan.mesh(), seat.rank, store, timeout, seat.allLocal()));
  } catch (const std::exception &failure) {
    abort(causeOf(failure));
  }
}

Job openAsRank(const TrainingOptions &options, const Seat &seat) {
  Job job(options);
  const Mesh &mesh = job.plan.mesh();
  if (mesh.worldSize() != seat.worldSize)
    throw Error(std::format("{} is for {} ranks ({}), but {} started {}; start as many, or compile "
                            "it with another --mesh",
                            options.plan.string(), mesh.worldSize(), mesh.str(), seat.launcher,
                            seat.worldSize));
  job.checkMemory(seat.localSize);
  if (seat.rank == 0)
    job.checkOutputs();
  return job;
}

} // namespace

void runTraining(const TrainingOptions &options) {
  if (std::optional<Seat> assigned = assignedSeat())
    return runAssignedRank(*assigned, [&](const Seat &seat, const Abort &abort) {
      try {
        runRank(openAsRank(options, seat), seat, abort);
      } catch (const std::exception &failure) {
        abort(causeOf(failure));
      }
    });

  Job job(options);
  int64_t ranks = job.plan.mesh().worldSize();
  job.checkMemory(ranks);
  job.checkOutputs();
  launchLocalRanks(ranks, timeoutOf(options),
                   [&](const Seat &seat, const Abort &abort) { runRank(job, seat, abort); });
}

} // namespace hp
