#include "runtime/trace/Trace.h"

#include "runtime/trace/ClockOffset.h"
#include "runtime/trace/TraceFile.h"

#include <algorithm>

namespace hp {
namespace {

int64_t bytesOf(const std::vector<Timing> &timings) {
  return static_cast<int64_t>(std::span(timings).size_bytes());
}

} // namespace

Trace::Trace(const LoadedPlan &plan, dtensor::DeviceMesh mesh, int64_t steps, int64_t limit,
             int64_t stepsDone)
    : plan(plan), mesh(std::move(mesh)) {
  int64_t instructions = 0;
  for (const LoadedStage &stage : plan.stages())
    instructions += stage.instructionsPerStep();
  instructions *= plan.mesh().worldSize() / std::ssize(plan.tables().stages);
  showsOps = instructions <= limit;
  coveredSteps =
      std::clamp<int64_t>(limit / std::max<int64_t>(instructions, 1), 1, steps - stepsDone);
  firstStep = steps - coveredSteps + 1;
  timings.resize(coveredSteps * instructionsPerStepOf(this->mesh.rank()));
  origin = std::chrono::steady_clock::now();
  // So that no rank's first step begins before the first rank's origin.
  this->mesh.barrier();
}

int64_t Trace::instructionsPerStepOf(int64_t rank) const {
  return plan.stageAt(plan.mesh().coordinatesOf(rank)).instructionsPerStep();
}

std::span<Timing> Trace::timingsOf(int64_t step) {
  if (step < firstStep || step >= firstStep + coveredSteps)
    return {};
  size_t length = timings.size() / coveredSteps;
  return std::span(timings).subspan((step - firstStep) * length, length);
}

void Trace::write(const std::filesystem::path &path) const {
  Communicator &all = mesh.group();
  c10::Stream stream = hostStream();
  if (all.index() != 0) {
    answerClockQueries(all);
    all.wait(all.send(timings.data(), bytesOf(timings), c10::kByte, 0, stream), stream);
    return barrier(all);
  }
  TraceFile file(path, plan, origin, showsOps);
  file.addRank(0, firstStep, timings);
  // One rank at a time, so that this one needs little memory.
  for (int64_t rank = 1; rank < all.size(); ++rank) {
    std::chrono::nanoseconds ahead = measureClockOffset(all, rank);
    std::vector<Timing> theirs(coveredSteps * instructionsPerStepOf(rank));
    all.wait(all.receive(theirs.data(), bytesOf(theirs), c10::kByte, rank, stream), stream);
    for (Timing &timing : theirs)
      timing = {timing.begin - ahead, timing.end - ahead};
    file.addRank(rank, firstStep, theirs);
  }
  file.commit();
  barrier(all);
}

} // namespace hp
