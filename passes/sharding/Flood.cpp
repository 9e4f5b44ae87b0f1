#include "passes/sharding/Flood.h"

#include "passes/sharding/AxisStates.h"

using namespace mlir;

namespace hp {

using rules::Strategy;

void Flood::spreadFrom(size_t node, Strategy strategy) {
  accept(node, std::move(strategy));
  while (!frontier.empty() || !undecided.empty()) {
    if (!frontier.empty()) {
      visit(frontier.front());
      frontier.pop_front();
      continue;
    }
    auto offers = undecided.extract(undecided.begin());
    // For equal traffic, a split result beats a partial one, and the first operand the others.
    accept(offers.key(), std::ranges::min(offers.mapped(), {}, [&](const Strategy &offered) {
             return std::tuple(mismatchOf(offers.key(), offered),
                               llvm::any_of(offered.results, isPartial),
                               !isSplit(offered.operands.front()));
           }));
  }
}

void Flood::accept(size_t node, Strategy strategy) {
  auto reach = [&](ArrayRef<size_t> numbers, ArrayRef<AxisState> states) {
    for (auto [tensor, state] : llvm::zip_equal(numbers, states))
      if (isSplit(state) && conducts(tensor) &&
          tensors.try_emplace(tensor, std::get<Split>(state)).second)
        frontier.push_back(tensor);
  };
  reach(graph.nodes[node].operands, strategy.operands);
  reach(graph.nodes[node].results, strategy.results);
  reached.emplace(node, std::move(strategy));
}

void Flood::offer(size_t index, std::optional<Strategy> strategy) {
  const ShardingGraph::Node &node = graph.nodes[index];
  if (!strategy || !graph.admits(node, axis, *strategy))
    return;
  if (node.flops > 0)
    undecided[index].push_back(std::move(*strategy));
  else
    accept(index, std::move(*strategy));
}

void Flood::visit(size_t tensor) {
  const Split &split = tensors.at(tensor);
  if (size_t index = graph.tensors[tensor].producer; !reached.contains(index)) {
    const ShardingGraph::Node &node = graph.nodes[index];
    if (node.rule)
      offer(index, rules::followResult(*node.rule, graph.positionOf(tensor), split, axis));
    else if (isa<ParameterOp>(node.op))
      offer(index, Strategy{{}, {split}});
  }
  for (ShardingGraph::Use use : graph.tensors[tensor].uses) {
    const ShardingGraph::Node &node = graph.nodes[use.node];
    if (reached.contains(use.node))
      continue;
    if (node.rule)
      offer(use.node, rules::followOperand(*node.rule, use.operand, split, axis));
    else if (isa<GradientOp>(node.op))
      offer(use.node, Strategy{{split, split}, {}});
  }
}

double Flood::mismatchOf(size_t index, const Strategy &strategy) const {
  const ShardingGraph::Node &node = graph.nodes[index];
  double bytes = 0;
  for (auto [tensor, state] : llvm::zip_equal(node.operands, strategy.operands))
    if (auto known = tensors.find(tensor); known != tensors.end())
      bytes += graph.tensors[tensor].bytes * trafficOf(known->second, state, axis);
  for (auto [tensor, state] : llvm::zip_equal(node.results, strategy.results))
    if (auto known = tensors.find(tensor); known != tensors.end())
      bytes += graph.tensors[tensor].bytes * trafficOf(state, known->second, axis);
  return bytes;
}

} // namespace hp
