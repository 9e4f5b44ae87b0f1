#include "passes/sharding/AxisPropagation.h"

#include "passes/sharding/AxisStates.h"

using namespace mlir;

namespace hp {

using rules::Strategy;

static bool replicatesAll(const Strategy &strategy) {
  return llvm::all_of(strategy.operands, isReplicated) &&
         llvm::all_of(strategy.results, isReplicated);
}

static Strategy replicate(const ShardingGraph::Node &node) {
  return {std::vector<AxisState>(node.operands.size()),
          std::vector<AxisState>(node.results.size())};
}

AxisPropagation::AxisPropagation(const ShardingGraph &graph, Axis axis)
    : graph(graph), axis(std::move(axis)), tensors(graph.tensors.size()),
      strategies(graph.nodes.size()) {
  findWherePartialsMayStay();
  for (auto [index, node] : llvm::enumerate(graph.nodes))
    record(index, isa<AtenOp>(node.op) ? choose(node) : fixedStrategy(node));
  for (size_t index : llvm::reverse(llvm::seq(graph.nodes.size())))
    narrow(index);
}

void AxisPropagation::findWherePartialsMayStay() {
  for (const Node &node : llvm::reverse(graph.nodes))
    for (size_t result : node.results)
      tensors[result].mayStayPartial =
          llvm::all_of(graph.tensors[result].uses, [&](ShardingGraph::Use use) {
            return keepsPartial(graph.nodes[use.node], use.operand);
          });
}

bool AxisPropagation::keepsPartial(const Node &node, size_t operand) const {
  if (isa<GradientOp>(node.op))
    return splitsSamples(axis);
  if (isa<LossOp>(node.op)) // Nothing in the step waits for its reduction.
    return true;
  if (!node.rule ||
      !llvm::all_of(node.results, [&](size_t result) { return tensors[result].mayStayPartial; }))
    return false;
  // An operand that holds samples is split, and would have to be gathered to meet a partial one.
  auto holdsSamples = [&](size_t other) {
    const ShardingGraph::Tensor &tensor = graph.tensors[node.operands[other]];
    return tensor.dependsOnInputs && !tensor.placement.dims().empty();
  };
  return llvm::any_of(node.rule->linearIn, [&](const std::vector<size_t> &group) {
    return llvm::is_contained(group, operand) &&
           llvm::none_of(llvm::seq(node.operands.size()), [&](size_t other) {
             return !llvm::is_contained(group, other) && holdsSamples(other);
           });
  });
}

Strategy AxisPropagation::fixedStrategy(const Node &node) const {
  Strategy strategy = replicate(node);
  for (auto [state, result] : llvm::zip_equal(strategy.results, node.results))
    state = graph.tensors[result].placement.along(axis.name);
  if (isa<GradientOp>(node.op)) {
    // The post-backward hook reduces whole buckets, so each gradient must reach it as a sum.
    const AxisState &parameter = tensors[node.operands[0]].state;
    strategy.operands = {parameter, splitsSamples(axis) ? Partial() : parameter};
  } else if (isa<RedistributeOp>(node.op)) {
    strategy.operands = strategy.results;
  }
  return strategy;
}

/// In order of preference, for equal costs.
std::vector<Strategy> AxisPropagation::candidates(const Node &node) const {
  if (!node.rule)
    return {replicate(node)};
  std::vector<Strategy> found;
  for (auto [index, operand] : llvm::enumerate(node.operands))
    if (const auto *split = std::get_if<Split>(&tensors[operand].state))
      if (std::optional<Strategy> follows = rules::followOperand(*node.rule, index, *split, axis))
        if (!llvm::is_contained(found, *follows))
          found.push_back(std::move(*follows));
  // Between ranks, a sum that is resolved early serves all of its users. In time, resolving it
  // ends the loop for all that follows, so it is put off.
  if (!axis.runsInTime())
    found.push_back(replicate(node));
  auto isPendingSum = [&](size_t operand) {
    return tensors[node.operands[operand]].state == AxisState(Partial());
  };
  for (auto [index, group] : llvm::enumerate(node.rule->linearIn))
    if (llvm::any_of(group, isPendingSum))
      found.push_back(rules::passPartial(*node.rule, index));
  if (axis.runsInTime())
    found.push_back(replicate(node));
  return found;
}

Strategy AxisPropagation::choose(const Node &node) const {
  std::optional<std::pair<bool, double>> least;
  Strategy best;
  for (Strategy &strategy : candidates(node)) {
    std::pair price(breaksTime(node, strategy), cost(node, strategy));
    if ((!least || price < *least) && graph.admits(node, axis, strategy)) {
      least = price;
      best = std::move(strategy);
    }
  }
  return best;
}

/// In bytes sent by a ring, up to a common factor.
double AxisPropagation::conversionCost(size_t tensor, const AxisState &wanted) const {
  const TensorState &known = tensors[tensor];
  auto serves = [&](const AxisState &copy) { return copy == wanted || isReplicated(copy); };
  if (isLocalChange(known.state, wanted) || llvm::any_of(known.copies, serves))
    return 0;
  double bytes = graph.tensors[tensor].bytes;
  if (isPartial(known.state))
    return isSplit(wanted) ? bytes : 2 * bytes;
  return isSplit(wanted) ? bytes / static_cast<double>(axis.size) : bytes;
}

double AxisPropagation::cost(const Node &node, const Strategy &strategy) const {
  double total = 0;
  for (auto [operand, wanted] : llvm::zip_equal(node.operands, strategy.operands))
    total += conversionCost(operand, wanted);
  for (auto [result, state] : llvm::zip_equal(node.results, strategy.results))
    if (isPartial(state) && !tensors[result].mayStayPartial)
      total += 2 * graph.tensors[result].bytes;
  return total;
}

/// A value that depends on no weight is never late: the prologue computes it for the whole batch.
bool AxisPropagation::arrivesLate(size_t tensor, const AxisState &wanted) const {
  return axis.runsInTime() && graph.tensors[tensor].dependsOnWeights &&
         (tensors[tensor].isLate || !isLocalChange(tensors[tensor].state, wanted));
}

/// A late operand can serve only an op that runs after the loop, and only if it is a reduction:
/// gathering one would keep the activations of all micro-batches.
bool AxisPropagation::breaksTime(const Node &node, const Strategy &strategy) const {
  return !llvm::all_of_zip(node.operands, strategy.operands,
                           [&](size_t operand, const AxisState &wanted) {
                             return !arrivesLate(operand, wanted) ||
                                    (replicatesAll(strategy) && !isSplit(tensors[operand].state));
                           });
}

void AxisPropagation::record(size_t index, Strategy strategy) {
  const Node &node = graph.nodes[index];
  Operation *reducer = nullptr;
  bool isLate = false;
  for (auto [operand, wanted] : llvm::zip_equal(node.operands, strategy.operands)) {
    TensorState &known = tensors[operand];
    if (graph.tensors[operand].dependsOnWeights && !reducer)
      reducer = known.reducer;
    isLate |= arrivesLate(operand, wanted);
    if (!isLocalChange(known.state, wanted) && !llvm::is_contained(known.copies, wanted))
      known.copies.push_back(wanted);
  }
  for (auto [result, state] : llvm::zip_equal(node.results, strategy.results)) {
    tensors[result].state = state;
    tensors[result].isLate = isLate;
    if (isLate || isPartial(state))
      tensors[result].reducer = reducer ? reducer : node.op;
  }
  strategies[index] = std::move(strategy);
}

std::optional<AxisState> AxisPropagation::wantedByAllUsers(size_t tensor) const {
  auto wishes = llvm::map_range(graph.tensors[tensor].uses, [&](ShardingGraph::Use use) {
    return strategies[use.node].operands[use.operand];
  });
  if (wishes.empty() || !llvm::all_equal(wishes))
    return std::nullopt;
  return *wishes.begin();
}

void AxisPropagation::narrow(size_t index) {
  const Node &node = graph.nodes[index];
  if (!node.rule || !replicatesAll(strategies[index]))
    return;
  auto suitsUsers = [&](size_t result, const AxisState &state) {
    return graph.tensors[result].uses.empty() || wantedByAllUsers(result) == state;
  };
  // A change in what is communicated is the forward sweep's business.
  auto staysAsCheap = [&](size_t operand, const AxisState &state) {
    return isReplicated(state) || isReplicated(tensors[operand].state) ||
           tensors[operand].state == state;
  };
  for (auto [position, result] : llvm::enumerate(node.results)) {
    std::optional<AxisState> wanted = wantedByAllUsers(result);
    if (!wanted || !isSplit(*wanted) || tensors[result].isLate)
      continue;
    std::optional<Strategy> narrowed =
        rules::followResult(*node.rule, position, std::get<Split>(*wanted), axis);
    if (narrowed && llvm::all_of_zip(node.results, narrowed->results, suitsUsers) &&
        llvm::all_of_zip(node.operands, narrowed->operands, staysAsCheap) &&
        graph.admits(node, axis, *narrowed))
      return record(index, std::move(*narrowed));
  }
}

bool AxisPropagation::communicatesFor(size_t node) const {
  return !llvm::all_of_zip(graph.nodes[node].operands, strategies[node].operands,
                           [&](size_t operand, const AxisState &wanted) {
                             return isLocalChange(tensors[operand].state, wanted);
                           });
}

Operation *AxisPropagation::findCoupling() const {
  for (auto [node, strategy] : llvm::zip_equal(graph.nodes, strategies)) {
    if (!breaksTime(node, strategy))
      continue;
    for (size_t operand : node.operands)
      if (graph.tensors[operand].dependsOnWeights && tensors[operand].reducer)
        return tensors[operand].reducer;
    return node.op;
  }
  return nullptr;
}

} // namespace hp
