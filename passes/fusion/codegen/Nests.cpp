#include "passes/fusion/codegen/Nests.h"

#include "llvm/ADT/STLExtras.h"

#include <numeric>

namespace hp::fusion {

bool hasSupportedTypes(const Kernel &kernel) {
  for (const Nest &nest : kernel.nests) {
    for (const Node &node : nest.nodes) {
      mlir::Type held = registerTypeOf(isAccess(node) ? kernel.operands[node.operand] : node.type);
      if (!held)
        return false;
      if (isReduction(node) &&
          (!node.type.isF32() || registerTypeOf(nest.nodes[node.inputs[0]].type) != held))
        return false;
    }
  }
  return true;
}

std::vector<Nest> joinNests(llvm::ArrayRef<Nest> nests) {
  // Every result is held in registers until the stores, so joining has a limit.
  constexpr size_t kMostJoinedNodes = 96;
  std::vector<Nest> joined;
  for (const Nest &nest : nests) {
    auto *host = llvm::find_if(llvm::MutableArrayRef(joined), [&](const Nest &other) {
      return other.sizes == nest.sizes && needsWholeRows(other) == needsWholeRows(nest) &&
             other.nodes.size() + nest.nodes.size() <= kMostJoinedNodes;
    });
    if (host == joined.data() + joined.size()) {
      joined.push_back(nest);
      continue;
    }
    size_t shift = host->nodes.size();
    for (const Node &node : nest.nodes)
      for (unsigned &input : host->nodes.emplace_back(node).inputs)
        input += shift;
  }
  return joined;
}

int64_t rowsOf(const Nest &nest) {
  return std::accumulate(nest.sizes.begin(), nest.sizes.end() - 1, int64_t{1}, std::multiplies());
}

int64_t stepOf(const Node &node, const Nest &nest) {
  return isAccess(node) && nest.sizes.back() > 1 ? node.strides.back() : 0;
}

bool needsWholeRows(const Nest &nest) {
  return llvm::any_of(nest.nodes, [&](const Node &node) {
    return isReduction(node) || (node.kind == Node::Kind::Store && stepOf(node, nest) == 0);
  });
}

} // namespace hp::fusion
