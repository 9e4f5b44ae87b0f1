#include "kernels/mhc/Reference.h"
#include "test/unit/mhc/Problem.h"

#include <cmath>
#include <functional>

namespace hp::kernels::mhc {
namespace {

constexpr Shape kShape{2, 3, Dtype::Float64, Dtype::Float64};

/// Compares each element's gradient with a central difference of the sum of the outputs, weighted
/// by their gradients.
void expectFiniteDifferences(Problem<double> &problem, const Names &inputs, const Names &outputs,
                             const std::function<void()> &forward) {
  constexpr double kStep = 1e-5;
  auto lossAt = [&](Array &input, int64_t index, double value) {
    input.set(index, value);
    forward();
    double loss = 0;
    for (const std::string &name : outputs)
      for (int64_t i = 0; i < problem[name].size(); ++i)
        loss += problem[name][i] * problem["grad_" + name][i];
    return loss;
  };
  for (const std::string &name : inputs) {
    Array &input = problem[name];
    for (int64_t i = 0; i < input.size(); ++i) {
      double value = input[i];
      double rise = lossAt(input, i, value + kStep) - lossAt(input, i, value - kStep);
      input.set(i, value);
      ASSERT_NEAR(problem["grad_" + name][i], rise / (2 * kStep), 1e-8) << name << " " << i;
    }
  }
}

TEST(MhcReference, BoundaryAgreesWithFiniteDifferences) {
  Problem<double> problem(kShape);
  reference::run(problem.forward());
  reference::run(problem.backward());
  expectFiniteDifferences(problem, kInputs, kOutputs, [&] { reference::run(problem.forward()); });
}

TEST(MhcReference, ClassicFormAgreesWithFiniteDifferences) {
  for (int rounds : {1, 4}) {
    Problem<double> problem(kShape);
    problem.rounds = rounds;
    reference::run(problem.collapse());
    reference::run(problem.collapseBackward());
    expectFiniteDifferences(problem, kCollapseInputs, kCollapseOutputs,
                            [&] { reference::run(problem.collapse()); });
  }
}

TEST(MhcReference, MakesTheMatrixDoublyStochastic) {
  Problem<double> problem(kShape);
  problem.hcEps = 0;
  reference::run(problem.forward());
  for (int line = 0; line < kStreams; ++line) {
    double row = 0, column = 0;
    for (int k = 0; k < kStreams; ++k) {
      row += problem["next_mix"][line * kStreams + k];
      column += problem["next_mix"][k * kStreams + line];
    }
    EXPECT_NEAR(row, 1, 1e-6);
    EXPECT_NEAR(column, 1, 1e-14);
  }
}

} // namespace
} // namespace hp::kernels::mhc
