#include "runtime/train/Training.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/comm/Communicator.h"
#include "runtime/dtensor/Launch.h"
#include "runtime/dtensor/Model.h"
#include "runtime/executor/BoundCall.h"
#include "runtime/launch/Membership.h"
#include "runtime/memory/Pages.h"
#include "runtime/trace/Trace.h"
#include "runtime/train/Job.h"
#include "runtime/train/Progress.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <cmath>
#include <format>
#include <iostream>

namespace hp {
namespace {

using Clock = std::chrono::steady_clock;

std::chrono::milliseconds timeoutOf(const TrainingOptions &options) {
  return std::chrono::ceil<std::chrono::milliseconds>(options.timeout);
}

/// It returns only once all ranks have ended the step, which is what `seconds` measures.
int64_t peakBytesOfAllRanks(Communicator &all, c10::Device device) {
  int64_t bytes = device.is_cpu() ? peakResidentBytes() : peakBytesOn(device);
  all.wait(all.allReduce(&bytes, &bytes, 1, c10::kLong, Reduction::Max, hostStream()),
           hostStream());
  return bytes;
}

Progress startProgress(const Job &job) {
  const Mesh &mesh = job.plan.mesh();
  uint64_t arena = 0;
  for (const auto &stage : job.plan.tables().stages)
    arena = std::max(arena, stage->arena_bytes);
  const bool onCpus = job.plan.deviceType() == c10::kCPU;
  const int threads = at::get_num_threads();
  std::cerr << std::format("training on {} rank{} ({}), each with {} and an arena of {}{}\n",
                           mesh.worldSize(), mesh.worldSize() == 1 ? "" : "s", mesh.str(),
                           onCpus ? std::format("{} thread{}", threads, threads == 1 ? "" : "s")
                                  : "a GPU",
                           job.plan.tables().stages.size() == 1 ? "" : "up to ",
                           formatBytes(static_cast<double>(arena)));
  if (onCpus && countGpus() > 0)
    std::cerr << std::format("note: {} is for CPUs, so this machine's GPUs stay idle; to use them, "
                             "compile it with --target cuda\n",
                             job.options.plan.string());
  if (!job.data.unusedNames().empty())
    std::cerr << std::format("note: {} holds '{}', which the plan does not take as an input\n",
                             job.options.data.string(), formatList(job.data.unusedNames(), "', '"));
  if (!job.weights.unusedNames().empty())
    std::cerr << std::format(
        "warning: {} holds '{}', which the model lacks and --save leaves out\n",
        job.options.weights.string(), formatList(job.weights.unusedNames(), "', '"));
  int64_t tokens = job.data.batchTokens();
  return {job.options.steps, tokens != 0 ? tokens : job.data.batchSamples(),
          tokens != 0 ? "tokens" : "samples", job.options.metrics};
}

void train(const Job &job, const dtensor::DeviceMesh &mesh) {
  const TrainingOptions &options = job.options;
  if (options.deterministic && !mesh.device().is_cpu())
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  dtensor::Model model(job.plan, mesh);
  model.loadWeights(job.weights);
  std::optional<Progress> progress;
  if (mesh.rank() == 0)
    progress = startProgress(job);
  std::optional<Trace> trace;
  if (!options.trace.empty())
    trace.emplace(job.plan, mesh, options.steps);
  Communicator &everyone = mesh.group();
  barrier(everyone);

  StepSettings settings{options.seed, options.optimizer, options.clip, job.undecayed,
                        options.poison};
  Clock::time_point previousEnd = Clock::now();
  for (int64_t step = 1; step <= options.steps; ++step) {
    settings.optimizer.learningRate = options.rate.at(step, options.steps);
    if (trace)
      settings.timings = trace->timingsOf(step);
    dtensor::StepOutputs outputs = model.step(job.data, settings);
    if (step < options.steps)
      model.prefetch(job.data);
    // Here, and only here, the host waits for a GPU. If communication has failed, these numbers
    // mean nothing, and the collective after them throws.
    const auto norm = outputs.gradientNorm.toLocal().item<double>();
    const auto loss = outputs.loss.toLocal().item<double>();
    if (step == 1 && !options.dumpGrads.empty())
      model.saveGradients(options.dumpGrads);
    int64_t peakBytes = peakBytesOfAllRanks(everyone, mesh.device());
    Clock::time_point end = Clock::now();
    std::chrono::duration<double> elapsed = end - std::exchange(previousEnd, end);
    if (progress)
      progress->record(
          {step, loss, norm, settings.optimizer.learningRate, elapsed.count(), peakBytes});
    // The loss would not tell: that of a batch without labels is NaN, and does no harm.
    if (!std::isfinite(norm)) {
      barrier(everyone);
      throw Error(
          std::format("the gradient norm of step {} is {}, so the weights are ruined and are "
                      "not saved; check the data, or lower --lr",
                      step, std::isnan(norm) ? "not a number" : "infinite"));
    }
  }

  if (!options.save.empty()) {
    model.saveWeights(options.save / kWeightsFile);
    if (mesh.rank() == 0) {
      copyModelFiles(options.weights, options.save);
      std::cerr << std::format("saved the weights in {}\n", options.save.string());
    }
  }
  if (trace)
    trace->write(options.trace);
}

void runRank(const Job &job, const Seat &seat, const Abort &abort) {
  retainFreedMemory();
  dtensor::runRank(
      job.plan.mesh(), [&](const dtensor::DeviceMesh &mesh) { train(job, mesh); },
      {timeoutOf(job.options), job.options.threads, job.terms(), job.plan.deviceType()}, seat,
      abort);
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

/// In a process of its own, because ranks cannot be forked from one that has counted the GPUs.
void requireLocalGpus(int64_t ranks, std::chrono::milliseconds timeout) {
  launchLocalRanks(1, timeout, [&](const Seat &, const Abort &abort) {
    try {
      requireGpus(ranks);
    } catch (const std::exception &failure) {
      abort(causeOf(failure));
    }
  });
}

} // namespace

void runTraining(const TrainingOptions &options) {
  if (std::optional<Seat> assigned = assignedSeat())
    return runAssignedRank(*assigned, [&](const Seat &seat, const Abort &abort) {
      try {
        runRank(openAsRank(options, seat), seat, abort);
      } catch (const std::exception &failure) {
        Membership(seat, timeoutOf(options)).leave(causeOf(failure));
        abort(causeOf(failure));
      }
    });

  Job job(options);
  int64_t ranks = job.plan.mesh().worldSize();
  job.checkMemory(ranks);
  job.checkOutputs();
  if (job.plan.deviceType() == c10::kCUDA && ranks > 1)
    requireLocalGpus(ranks, timeoutOf(options));
  launchLocalRanks(ranks, timeoutOf(options),
                   [&](const Seat &seat, const Abort &abort) { runRank(job, seat, abort); });
}

} // namespace hp
