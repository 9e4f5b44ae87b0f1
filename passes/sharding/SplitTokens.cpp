// Sequence and context parallelism: finds one split of the tokens for all activations.
//
// The tokens are the dimensions of a product's activation that its weight does not have. They are
// flattened by then, so the split is chosen on the tensor that they were flattened from, and spread
// from there. An encoder and a decoder each get their own.
//
// `tp` uses it between its regions, for norms and residuals. It takes the outermost dimension that
// divides, as its gathers then need no staging copy. `cp` takes the sequence, and deals positions
// out in turn, so that each rank has as many early as late queries under a causal mask.

#include "passes/sharding/AxisStates.h"
#include "passes/sharding/Flood.h"
#include "passes/sharding/Guide.h"

using namespace mlir;

namespace hp {

using rules::Strategy;

std::optional<Split> splitLocalPart(const Placement &placement, size_t dim, const Axis &axis,
                                    bool interleaved) {
  Split split{static_cast<int64_t>(dim)};
  for (const Segment &segment : placement.dims()[dim].segments()) {
    int64_t inner = 1, block = 0;
    for (const Piece &piece : llvm::reverse(segment.pieces)) {
      if (piece.isLocal() && piece.size % axis.size == 0 && !(interleaved && block > 0))
        block = interleaved ? inner : inner * (piece.size / axis.size);
      inner *= piece.size;
    }
    if (block == 0 || inner != segment.size)
      return std::nullopt;
    split.stripes.push_back({segment.size, block});
  }
  return split.stripes.empty() ? std::nullopt : std::optional(split);
}

namespace {
/// A product's activation, and the views that lead to it from a tensor that is no view.
class Operand {
public:
  Operand(const ShardingGraph &graph, size_t node, size_t position) : graph(graph) {
    path.push_back({node, position});
    while (graph.nodes[source().producer].isView)
      path.push_back({source().producer, 0});
  }

  const ShardingGraph::Tensor &source() const { return graph.tensors[tensorAt(path.back())]; }

  /// The product's strategy if the source is split so, provided that no weight is split.
  std::optional<Strategy> follow(AxisState state, const Axis &axis) const {
    std::optional<Strategy> strategy;
    for (size_t step = path.size(); step-- > 0;) {
      const ShardingGraph::Node &node = graph.nodes[path[step].node];
      if (!node.rule || !isSplit(state))
        return std::nullopt;
      strategy = rules::followOperand(*node.rule, path[step].operand, std::get<Split>(state), axis);
      if (!strategy || !graph.admits(node, axis, *strategy))
        return std::nullopt;
      if (step > 0)
        state = strategy->results[graph.positionOf(tensorAt(path[step - 1]))];
    }
    auto keepsWeightWhole = [&](size_t tensor, const AxisState &wanted) {
      return !graph.tensors[tensor].isWeight() || isReplicated(wanted);
    };
    if (strategy && llvm::all_of_zip(graph.nodes[path.front().node].operands, strategy->operands,
                                     keepsWeightWhole))
      return strategy;
    return std::nullopt;
  }

private:
  size_t tensorAt(ShardingGraph::Use use) const {
    return graph.nodes[use.node].operands[use.operand];
  }

  const ShardingGraph &graph;
  /// From the product up.
  SmallVector<ShardingGraph::Use> path;
};
} // namespace

static std::optional<Strategy> findSeed(const ShardingGraph &graph, size_t index, const Axis &axis,
                                        size_t firstDim) {
  const ShardingGraph::Node &node = graph.nodes[index];
  auto isWeight = [&](size_t tensor) { return graph.tensors[tensor].isWeight(); };
  const auto *activation = llvm::find_if(
      node.operands, [&](size_t tensor) { return graph.tensors[tensor].dependsOnInputs; });
  if (node.flops == 0 || !node.isForward || activation == node.operands.end() ||
      llvm::none_of(node.operands, isWeight))
    return std::nullopt;
  Operand operand(graph, index, activation - node.operands.begin());
  const Placement &placement = operand.source().placement;
  for (size_t dim = firstDim; dim < placement.dims().size(); ++dim)
    if (auto split = splitLocalPart(placement, dim, axis, axis.name == kContextAxis && dim > 0))
      if (std::optional<Strategy> seed = operand.follow(*split, axis))
        return seed;
  return std::nullopt;
}

void splitTokens(const ShardingGraph &graph, const Axis &axis, Guide &guide) {
  Flood flood(graph, axis, [&](size_t tensor) { return graph.tensors[tensor].isActivation(); });
  auto seedAll = [&](size_t firstDim) {
    for (size_t index : llvm::seq(graph.nodes.size()))
      if (!flood.strategies().contains(index))
        if (std::optional<Strategy> seed = findSeed(graph, index, axis, firstDim))
          flood.spreadFrom(index, std::move(*seed));
  };
  if (axis.name == kContextAxis)
    seedAll(1); // Samples are left to what has no sequence that divides.
  seedAll(0);
  for (const auto &[index, strategy] : flood.strategies())
    if (graph.nodes[index].rule)
      guide.preferred[index] = strategy;
}

} // namespace hp
