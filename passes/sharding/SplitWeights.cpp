// Tensor parallelism: finds how to split each weight, from the graph and the bytes moved.
//
// A split of one weight spreads to a region of ops that can run without communication. From an
// MLP's inner dimension it takes in both layers, the activation between them and their backwards;
// that is a column split followed by a row split. From the heads it takes in all of an attention,
// and a fused weight's three parts; from the vocabulary, the head, the loss and a tied embedding.
//
// A region pays for what crosses its border. Regions are taken in the order of their bytes for each
// flop, unless they contradict one that is taken, as the residual stream's width soon does.

#include "passes/sharding/AxisStates.h"
#include "passes/sharding/Flood.h"
#include "passes/sharding/Guide.h"

#include <set>

using namespace mlir;

namespace hp {

using rules::Strategy;
using Node = ShardingGraph::Node;

namespace {
struct Region {
  std::map<size_t, Strategy> strategies;
  /// Its flops, discounted where the split is uneven, and the bytes at its border.
  double flops = 0, bytes = 0;
  /// It meets an op that cannot follow the split.
  bool isBlocked = false;
};

class WeightSplitter {
public:
  WeightSplitter(const ShardingGraph &graph, const Axis &axis, Guide &guide)
      : graph(graph), axis(axis), guide(guide), tried(graph.nodes.size()) {}

  void run() {
    for (auto [index, node] : llvm::enumerate(graph.nodes))
      for (size_t factor : seedsOf(node))
        explore(index, factor);
    std::ranges::stable_sort(
        regions, {}, [](const Region &region) { return region.bytes / (region.flops + 1); });
    for (Region &region : regions)
      take(region);
    splitLeftovers();
    gatherBeforeViews();
  }

private:
  bool isMatrix(size_t tensor) const {
    return graph.tensors[tensor].isWeight() && graph.tensors[tensor].placement.dims().size() >= 2;
  }

  bool isGiven(size_t tensor) const {
    Value value = graph.tensors[tensor].value;
    if (auto parameter = value.getDefiningOp<ParameterOp>())
      return isPinned(parameter, axis.name) || placementOf(value).uses(axis.name);
    auto pin = value.getDefiningOp<PinOp>();
    return pin && pin.getAxes().getValue().find(axis.name);
  }

  /// The factors of the weight matrices that an op reads. Chunks of those may cut through a head,
  /// so the factors into which a reshape divides the features are seeds too.
  SmallVector<size_t> seedsOf(const Node &node) const {
    SmallVector<size_t> factors;
    auto call = dyn_cast<AtenOp>(node.op);
    if (!call || !node.rule || !node.isForward || rules::isPointwise(call.getTarget()))
      return factors;
    for (auto [tensor, dims] : llvm::zip_equal(node.operands, node.rule->operands)) {
      if (!node.isView && isMatrix(tensor))
        for (const rules::DimensionFactors &dim : dims)
          for (const rules::Product &product : dim)
            llvm::append_range(factors, product);
      if (node.isView && graph.tensors[tensor].isActivation() && !dims.empty() &&
          dims.back().size() == 1 && dims.back().front().size() > 1)
        factors.push_back(dims.back().front().front());
    }
    return factors;
  }

  void explore(size_t index, size_t factor) {
    const Node &node = graph.nodes[index];
    if (!node.rule || node.rule->factors[factor].size < axis.size)
      return;
    std::optional<Strategy> seed = rules::splitFactor(*node.rule, factor, axis);
    if (!seed || !graph.admits(node, axis, *seed) || llvm::is_contained(tried[index], *seed))
      return;
    // What depends on no weight can be sliced for each user, so it does not tie their splits.
    Flood flood(graph, axis, [&](size_t tensor) {
      return graph.tensors[tensor].dependsOnWeights && !isGiven(tensor);
    });
    flood.spreadFrom(index, std::move(*seed));
    for (const auto &[reached, strategy] : flood.strategies())
      tried[reached].push_back(strategy);
    if (llvm::any_of(flood.strategies(), [&](const auto &entry) {
          return splitsParameter(graph.nodes[entry.first], entry.second);
        }))
      regions.push_back(price(flood));
  }

  bool splitsParameter(const Node &node, const Strategy &strategy) const {
    return !llvm::all_of_zip(
        node.operands, strategy.operands, [&](size_t tensor, const AxisState &state) {
          return !isSplit(state) || !graph.tensors[tensor].value.getDefiningOp<ParameterOp>();
        });
  }

  /// The part of the op's work that falls to the first rank, which has the most.
  double largestShare(const Node &node, const Strategy &strategy) const {
    for (auto [tensor, state] : llvm::zip_equal(node.operands, strategy.operands)) {
      Placement whole(graph.tensors[tensor].placement.shape());
      if (auto split = isSplit(state) ? whole.with(axis, state) : std::nullopt)
        return static_cast<double>(split->localElements()) /
               static_cast<double>(std::max<int64_t>(whole.localElements(), 1));
    }
    return 1;
  }

  Region price(const Flood &flood) const {
    Region region{flood.strategies()};
    std::set<size_t> crossing;
    for (const auto &[index, strategy] : region.strategies) {
      const Node &node = graph.nodes[index];
      if (node.flops > 0)
        region.flops += node.flops / largestShare(node, strategy) / static_cast<double>(axis.size);
      for (auto [tensor, state] : llvm::zip_equal(node.operands, strategy.operands))
        if (isReplicated(state) && graph.tensors[tensor].isActivation())
          crossing.insert(graph.sourceOf(tensor));
      for (auto [tensor, state] : llvm::zip_equal(node.results, strategy.results))
        if (isPartial(state))
          crossing.insert(tensor);
    }
    for (const auto &[tensor, split] : flood.splits()) {
      if (!isFollowed(tensor, split, region)) {
        region.isBlocked = true;
        crossing.insert(tensor);
      }
    }
    for (size_t tensor : crossing)
      region.bytes += graph.tensors[tensor].bytes;
    return region;
  }

  /// Whether the tensor's producer and all of its users have it split so.
  bool isFollowed(size_t tensor, const AxisState &split, const Region &region) const {
    const ShardingGraph::Tensor &known = graph.tensors[tensor];
    auto producer = region.strategies.find(known.producer);
    size_t result = graph.positionOf(tensor);
    return producer != region.strategies.end() && producer->second.results[result] == split &&
           llvm::all_of(known.uses, [&](ShardingGraph::Use use) {
             auto user = region.strategies.find(use.node);
             return user != region.strategies.end() && user->second.operands[use.operand] == split;
           });
  }

  void take(Region &region) {
    auto contradicts = [&](const auto &entry) {
      return guide.fixed[entry.first] && guide.fixed[entry.first] != entry.second;
    };
    // A table's region has no products to gain from, so it must at least be free of obstacles.
    if ((region.flops == 0 && region.isBlocked) || llvm::any_of(region.strategies, contradicts))
      return;
    for (auto &[index, strategy] : region.strategies)
      guide.fixed[index] = std::move(strategy);
  }

  /// No split of the operand would divide any work, as with mHC's projection.
  static bool needsWhole(const Node &node, size_t position) {
    auto staysWhole = [&](const rules::DimensionFactors &dim) {
      return dim.size() == 1 && dim[0].size() == 1 && node.rule->factors[dim[0][0]].mustStayWhole;
    };
    return node.rule && llvm::all_of(node.rule->operands[position], staysWhole);
  }

  /// A matrix in no region is still split, so that `tp` divides the state. Propagation then moves
  /// it or the activations, whichever is smaller.
  void splitLeftovers() {
    for (auto [node, fixed] : llvm::zip_equal(graph.nodes, guide.fixed)) {
      if (node.flops == 0 || fixed)
        continue;
      for (auto [position, operand] : llvm::enumerate(node.operands)) {
        if (needsWhole(node, position))
          continue;
        const ShardingGraph::Tensor &source = graph.tensors[graph.sourceOf(operand)];
        std::optional<Strategy> &parameter = guide.fixed[source.producer];
        if (parameter || !source.value.getDefiningOp<ParameterOp>() ||
            !isMatrix(graph.sourceOf(operand)) || isGiven(graph.sourceOf(operand)))
          continue;
        if (std::optional<Split> rows = splitLocalPart(source.placement, 0, axis))
          parameter = Strategy{{}, {*rows}};
      }
    }
  }

  /// An activation that a region needs whole is gathered before its views, and so only once.
  void gatherBeforeViews() {
    auto wantsWhole = [&](ShardingGraph::Use use) {
      const std::optional<Strategy> &user = guide.fixed[use.node];
      return user && isReplicated(user->operands[use.operand]);
    };
    for (size_t index : llvm::reverse(llvm::seq(graph.nodes.size()))) {
      const Node &node = graph.nodes[index];
      if (!node.isView || node.results.size() != 1 || guide.fixed[index])
        continue;
      const ShardingGraph::Tensor &view = graph.tensors[node.results.front()];
      // A slice is better taken first: less is gathered.
      if (view.isActivation() && view.bytes >= graph.tensors[node.operands.front()].bytes &&
          llvm::any_of(view.uses, wantsWhole))
        guide.fixed[index] = node.replicated();
    }
  }

  const ShardingGraph &graph;
  const Axis &axis;
  Guide &guide;
  std::vector<Region> regions;
  /// By node: its strategies in the floods so far. From those, a flood would find the same again.
  std::vector<std::vector<Strategy>> tried;
};
} // namespace

void splitWeights(const ShardingGraph &graph, const Axis &axis, Guide &guide) {
  WeightSplitter(graph, axis, guide).run();
}

} // namespace hp
