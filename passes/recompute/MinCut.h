// The cheapest set of edges that parts a source from a sink. Plain C++.

#pragma once

#include <cstddef>
#include <limits>
#include <vector>

namespace hp {

class MinCut {
public:
  static constexpr size_t kSource = 0, kSink = 1;
  static constexpr double kUncuttable = std::numeric_limits<double>::infinity();

  size_t addNode();
  /// Each path from the source to the sink must have an edge of finite cost.
  void addEdge(size_t from, size_t to, double cost);

  /// For each node, whether it is on the sink's side. Of equal cuts, that with the fewest such.
  std::vector<bool> solve();

private:
  struct Edge {
    size_t to;
    double room;
  };

  /// Each edge is followed by its reverse.
  std::vector<Edge> edges;
  std::vector<std::vector<size_t>> leaving = {{}, {}};
};

} // namespace hp
