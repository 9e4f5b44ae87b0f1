// Spreads a split from op to op, forwards and backwards, as far as it goes without communication.

#pragma once

#include "passes/sharding/ShardingGraph.h"

#include <deque>
#include <functional>

namespace hp {

class Flood {
public:
  /// The split goes only through the tensors that `conducts` picks.
  Flood(const ShardingGraph &graph, Axis axis, std::function<bool(size_t tensor)> conducts)
      : graph(graph), axis(std::move(axis)), conducts(std::move(conducts)) {}

  /// Gives a node its strategy, and spreads that. What earlier calls reached stays as it is.
  void spreadFrom(size_t node, rules::Strategy strategy);

  /// By node.
  const std::map<size_t, rules::Strategy> &strategies() const { return reached; }
  /// By tensor: the split with which it was first reached.
  const std::map<size_t, Split> &splits() const { return tensors; }

private:
  void accept(size_t node, rules::Strategy strategy);
  void offer(size_t index, std::optional<rules::Strategy> strategy);
  void visit(size_t tensor);
  double mismatchOf(size_t index, const rules::Strategy &strategy) const;

  const ShardingGraph &graph;
  Axis axis;
  std::function<bool(size_t)> conducts;
  std::map<size_t, rules::Strategy> reached;
  std::map<size_t, Split> tensors;
  std::deque<size_t> frontier;
  /// A product of two activations may be offered two strategies, as queries times keys is along the
  /// sequence. It chooses once nothing else is left to do, when the most is known of its tensors.
  std::map<size_t, std::vector<rules::Strategy>> undecided;
};

} // namespace hp
