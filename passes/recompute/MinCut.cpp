#include "passes/recompute/MinCut.h"

#include <algorithm>

namespace hp {

size_t MinCut::addNode() {
  leaving.emplace_back();
  return leaving.size() - 1;
}

void MinCut::addEdge(size_t from, size_t to, double cost) {
  leaving[from].push_back(edges.size());
  edges.push_back({to, cost});
  leaving[to].push_back(edges.size());
  edges.push_back({from, 0});
}

// Fills shortest paths until none is left. The search starts at the sink, so that the last one
// finds the sink's side.
std::vector<bool> MinCut::solve() {
  std::vector<size_t> onward(leaving.size());
  while (true) {
    std::vector<bool> reaches(leaving.size());
    reaches[kSink] = true;
    std::vector<size_t> queue = {kSink};
    for (size_t next = 0; next < queue.size() && !reaches[kSource]; ++next) {
      for (size_t edge : leaving[queue[next]]) {
        const size_t node = edges[edge].to;
        if (reaches[node] || !(edges[edge ^ 1].room > 0))
          continue;
        reaches[node] = true;
        onward[node] = edge ^ 1;
        queue.push_back(node);
      }
    }
    if (!reaches[kSource])
      return reaches;

    double flow = kUncuttable;
    for (size_t node = kSource; node != kSink; node = edges[onward[node]].to)
      flow = std::min(flow, edges[onward[node]].room);
    for (size_t node = kSource; node != kSink; node = edges[onward[node]].to) {
      edges[onward[node]].room -= flow;
      edges[onward[node] ^ 1].room += flow;
    }
  }
}

} // namespace hp
