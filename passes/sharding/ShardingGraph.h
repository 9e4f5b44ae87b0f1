// A step as placement sees it: each op with its rule, and the placements chosen so far.

#pragma once

#include "passes/analysis/Step.h"
#include "passes/sharding/rules/Rule.h"

namespace hp {

/// The rule of a call whose sizes are still global.
std::optional<rules::Rule> ruleOf(AtenOp call);

/// Values and ops are numbered, as propagation visits each of them many times.
struct ShardingGraph {
  struct Use {
    size_t node = 0, operand = 0;
  };
  struct Tensor {
    mlir::Value value;
    Placement placement;
    /// Global.
    double bytes = 0;
    bool dependsOnWeights = false, dependsOnInputs = false;
    size_t producer = 0;
    llvm::SmallVector<Use, 2> uses;

    /// A parameter, or something made of parameters alone.
    bool isWeight() const { return dependsOnWeights && !dependsOnInputs; }
    bool isActivation() const { return dependsOnWeights && dependsOnInputs; }
  };
  struct Node {
    mlir::Operation *op = nullptr;
    std::optional<rules::Rule> rule;
    llvm::SmallVector<size_t, 3> operands, results;
    /// The placement that the op needs of each operand.
    std::vector<Placement> expected;
    /// Global.
    double flops = 0;
    bool isView = false, isForward = false;

    rules::Strategy replicated() const {
      return {std::vector<AxisState>(operands.size()), std::vector<AxisState>(results.size())};
    }
  };

  /// The results of calls and pins start replicated. All other values keep the placements in their
  /// types.
  explicit ShardingGraph(mlir::func::FuncOp step);

  /// The tensor that is no view, and that this one looks into.
  size_t sourceOf(size_t tensor) const;
  /// Among its producer's results.
  size_t positionOf(size_t tensor) const;

  /// Whether a strategy along `axis` nests with the axes that the node already has.
  bool admits(const Node &node, const Axis &axis, const rules::Strategy &strategy) const;
  /// Adds a strategy that the node admits.
  void adopt(Node &node, const Axis &axis, const rules::Strategy &strategy);

  std::vector<Tensor> tensors;
  /// In the order of the function.
  std::vector<Node> nodes;
};

} // namespace hp
