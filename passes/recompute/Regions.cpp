#include "passes/recompute/Regions.h"

#include "passes/fsdp/Units.h"
#include "passes/sharding/AxisStates.h"

#include "llvm/ADT/StringSet.h"

#include <cmath>

using namespace mlir;

namespace hp {

/// It also holds names of parameters, which no module has.
static llvm::StringSet<> unitNamesOf(func::FuncOp step) {
  std::vector<UnitMember> parameters;
  for (ParameterOp parameter : step.getOps<ParameterOp>())
    parameters.push_back({parameter.getFirstName().str()});
  llvm::StringSet<> names;
  for (const std::string &unit : findUnits(parameters, /*looseBytes=*/0))
    names.insert(unit);
  return names;
}

/// Empty outside the repeated blocks.
static std::string blockAround(Operation *op, const llvm::StringSet<> &units) {
  std::string module = Origin(op->getLoc()).module;
  while (!module.empty() && !units.contains(module)) {
    const size_t dot = module.rfind('.');
    module.resize(dot == std::string::npos ? 0 : dot);
  }
  return module;
}

ForwardRegions::ForwardRegions(func::FuncOp step, LossOp loss, bool onlyBlocks) : loss(loss) {
  const llvm::StringSet<> units = unitNamesOf(step);
  const DenseSet<Value> fromWeights = dependentsOfWeights(step);
  const DenseSet<Value> fromInputs = dependentsOf(step, llvm::IsaPred<InputOp>);
  const bool isPipeline = step->hasAttr(attr::kTimeline);
  // What micro-batches share may be computed before their loop, where a copy would only add to it.
  const bool hasLoop = isPipeline || sizeOfAxis(step, kTimeAxis) > 1;

  std::map<std::pair<std::string, std::optional<Task>>, size_t> blocks;
  for (Operation &op : llvm::make_range(loss->getBlock()->begin(), loss->getIterator())) {
    const std::optional<Task> task = taskOf(&op);
    if (op.getNumResults() == 0 || op.getNumOperands() == 0 || isView(&op) ||
        !fromWeights.contains(op.getResult(0)) ||
        (hasLoop && !fromInputs.contains(op.getResult(0))) || isPipeline != task.has_value())
      continue;
    size_t number = regions.size();
    if (std::string block = blockAround(&op, units); !block.empty()) {
      number = blocks.try_emplace({std::move(block), task}, number).first->second;
      inBlocks.insert(&op);
    } else if (onlyBlocks) {
      continue;
    }
    if (number == regions.size())
      regions.push_back({{}, task});
    regions[number].ops.push_back(&op);
  }
  if (!onlyBlocks)
    joinNeighbours();
  for (auto [number, region] : llvm::enumerate(regions))
    for (Operation *op : region.ops)
      numbers[op] = number;
}

void ForwardRegions::joinNeighbours() {
  std::vector<double> bytes;
  double total = 0, savers = 0;
  for (const ForwardRegion &region : regions) {
    bytes.push_back(0);
    for (Operation *op : region.ops) {
      const int64_t saved = savedBytesOf(op);
      bytes.back() += static_cast<double>(saved);
      savers += saved > 0 ? 1 : 0;
    }
    total += bytes.back();
  }
  const double most = total / std::sqrt(std::max(savers, 1.0));
  double held = 0;
  std::vector<ForwardRegion> joined;
  for (auto [region, more] : llvm::zip_equal(regions, bytes)) {
    if (joined.empty() || joined.back().task != region.task || held + more > most) {
      joined.push_back({{}, region.task});
      held = 0;
    }
    held += more;
    llvm::append_range(joined.back().ops, region.ops);
  }
  regions = std::move(joined);
}

bool ForwardRegions::canRepeat(Operation *op) const {
  if (isa<RedistributeOp>(op))
    return !crossesMicrobatches(placementOf(op->getOperand(0)), placementOf(op->getResult(0)));
  // Indices are kept: a copy that rounded otherwise could choose other elements.
  auto holdsIndices = [](Value value) {
    return isa_and_present<IntegerType>(elementOf(value)) && !elementOf(value).isInteger(1);
  };
  // An embedding's table is not gathered again for the sake of a few rows.
  auto isIdleTable = [&](Value operand) {
    Value source = sourceOf(operand);
    return source.getDefiningOp<ParameterOp>() &&
           localBytes(source) > localBytes(op->getResult(0)) &&
           llvm::none_of(readsOf(source), [&](OpOperand *read) {
             return isa<AtenOp>(read->getOwner()) && loss->isBeforeInBlock(read->getOwner());
           });
  };
  return isa<AtenOp>(op) && llvm::none_of(op->getResults(), holdsIndices) &&
         (inBlocks.contains(op) || llvm::none_of(op->getOperands(), isIdleTable));
}

bool ForwardRegions::isBackwardRead(Value value, OpOperand *read) const {
  Operation *reader = read->getOwner();
  if (!isa<AtenOp, RedistributeOp>(reader) || !loss->isBeforeInBlock(reader))
    return false;
  const std::optional<Task> from = taskOf(value.getDefiningOp()), to = taskOf(reader);
  if (!from || !to)
    return !from && !to;
  if (from->isTransposed())
    return to->work == Work::TransposedBackward;
  return to->stage == from->stage && (to->work == Work::Backward || to->work == Work::Weights);
}

bool ForwardRegions::leaves(Value value) const {
  const size_t own = numbers.at(value.getDefiningOp());
  return llvm::any_of(readsOf(value), [&](OpOperand *read) {
    return numbers.lookup_or(read->getOwner(), regions.size()) != own &&
           !isBackwardRead(value, read);
  });
}

int64_t ForwardRegions::savedBytesOf(Operation *op) const {
  int64_t bytes = 0;
  for (Value result : op->getResults())
    if (llvm::any_of(readsOf(result),
                     [&](OpOperand *read) { return isBackwardRead(result, read); }))
      bytes += localBytes(result);
  return bytes;
}

} // namespace hp
