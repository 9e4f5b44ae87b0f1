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
    llvm::SmallVector<Use, 2> uses;
  };
  struct Node {
    mlir::Operation *op = nullptr;
    std::optional<rules::Rule> rule;
    llvm::SmallVector<size_t, 3> operands, results;
    /// The placement that the op needs of each operand.
    std::vector<Placement> expected;
  };

  /// The results of calls start replicated. All other values keep the placements in their types.
  explicit ShardingGraph(mlir::func::FuncOp step);

  /// Whether a strategy along `axis` nests with the axes that the node already has.
  bool admits(const Node &node, const Axis &axis, const rules::Strategy &strategy) const;
  /// Adds a strategy that the node admits.
  void adopt(Node &node, const Axis &axis, const rules::Strategy &strategy);

  std::vector<Tensor> tensors;
  /// In the order of the function.
  std::vector<Node> nodes;
};

} // namespace hp
