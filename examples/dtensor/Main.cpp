// Trains examples/byte_model.py from C++: it loads a plan, calls it with DTensors, and computes
// with the DTensors that come back. The same program runs any mesh, alone or under torchrun.

#include "runtime/dtensor/Launch.h"
#include "runtime/dtensor/Model.h"

#include <ATen/ops/arange.h>

#include <format>
#include <iostream>

using namespace hp::dtensor;

namespace {

constexpr int64_t kSteps = 3;

/// Rows that count upwards, so that each token's label is its successor.
Batch makeBatch(const Model &model, int64_t step) {
  hp::Shape shape = model.inputType("input_ids").layout.shape();
  at::Tensor tokens = at::arange(shape[0] * shape[1]).view(shape).add(step);
  auto place = [&](const std::string &name, const at::Tensor &whole) {
    return Batch::value_type(name, DTensor::distribute(whole.remainder(251), model.mesh(),
                                                       model.inputType(name).layout));
  };
  return {place("input_ids", tokens), place("labels", tokens.add(1))};
}

/// Each rank looks at its own rows, and one all-reduce finishes the sum.
double normOf(const DTensor &tensor) {
  size_t axes = tensor.placements().size();
  at::Tensor rows = tensor.redistribute(Placements(axes, Placement::shard(0))).toLocal();
  DTensor squares = DTensor::fromLocal(rows.square().sum(), tensor.mesh(),
                                       Placements(axes, Placement::partial()));
  return squares.fullTensor().sqrt().item<double>();
}

void train(const hp::LoadedPlan &plan, const hp::WeightFiles &weights, const DeviceMesh &mesh) {
  Model model(plan, mesh);
  model.loadWeights(weights);
  // A head of zeros starts by finding all 256 bytes equally likely.
  model.setWeight("head.weight", model.weight("head.weight").zero_());

  for (int64_t step = 1; step <= kSteps; ++step) {
    StepOutputs outputs = model.step(makeBatch(model, step), {.optimizer = {.learningRate = 0.01}});
    double headNorm = normOf(model.gradient("head.weight"));
    if (mesh.rank() == 0)
      std::cout << std::format("step {}  loss {:.6f}  gradient norm {:.6f}  of the head {:.6f}\n",
                               step, outputs.loss.toLocal().item<double>(),
                               outputs.gradientNorm.toLocal().item<double>(), headNorm);
  }
  DTensor head = model.weight("head.weight");
  if (mesh.rank() == 0)
    std::cout << "head.weight is " << head.str() << '\n';
}

} // namespace

int main(int argc, char **argv) {
  try {
    if (argc != 3)
      throw std::invalid_argument("usage: dtensor-example PLAN WEIGHTS");
    hp::LoadedPlan plan = hp::LoadedPlan::read(argv[1]);
    hp::WeightFiles weights(argv[2], plan);
    launch(plan.mesh(), [&](const DeviceMesh &mesh) { train(plan, weights, mesh); },
           {.device = plan.deviceType()});
    return 0;
  } catch (const std::exception &failure) {
    std::cerr << "dtensor-example: error: " << failure.what() << '\n';
    return 1;
  }
}
