// Runs a plan's step on one rank. It knows nothing of files, processes or the training loop.

#pragma once

#include "kernels/Optimizer.h"
#include "runtime/executor/InputSource.h"

#include <memory>
#include <set>

namespace hp {

class LoadedPlan;
class Values;
class World;

/// What may change from step to step.
struct StepSettings {
  int64_t seed = 0;
  /// Its `step` numbers the step. The executor sets `gradientScale`.
  kernels::AdamWOptions optimizer;
  /// Gradients are scaled down to this global norm, as by clip_grad_norm_.
  std::optional<double> clip;
  /// The first names of the parameters without weight decay.
  std::set<std::string> undecayed;
  /// Fill all memory but the state with NaN first, to expose a plan that reads stale values.
  bool poison = false;
};

struct StepResult {
  double loss = 0;
  /// Before clipping.
  double gradientNorm = 0;
  /// How many results of calls did not land in their planned memory, and were copied there.
  int64_t copiedResults = 0;
};

class Executor {
public:
  /// Takes the arena, resolves all ops and forms the groups, so all ranks must call it together.
  /// The weights are zero until they are written. `plan` and `world` must outlive it.
  Executor(const LoadedPlan &plan, World &world);
  ~Executor();

  const Values &values() const;
  /// Throws hp::Error with the source location of an instruction that fails.
  StepResult step(const InputSource &inputs, const StepSettings &settings);

private:
  class Program;
  std::unique_ptr<Program> program;
};

} // namespace hp
