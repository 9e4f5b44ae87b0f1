#include "passes/analysis/Step.h"

#include "mlir/IR/Iterators.h"

using namespace mlir;

namespace hp {

Mesh meshOf(func::FuncOp step) {
  auto mesh = step->getAttrOfType<MeshAttr>(attr::kMesh);
  return mesh ? mesh.getValue() : Mesh();
}

bool isPinned(ParameterOp parameter, StringRef axis) {
  auto pinned = parameter->getAttrOfType<MeshAttr>(attr::kPinned);
  return pinned && pinned.getValue().find(axis);
}

bool isView(Operation *op) {
  static constexpr std::array<StringRef, 6> kViews = {
      "aten.reshape.default", "aten.permute.default", "aten.expand.default",
      "aten.slice.Tensor",    "aten.select.int",      "aten.split_with_sizes.default"};
  if (auto call = dyn_cast<AtenOp>(op))
    return call->getNumOperands() == 1 && llvm::is_contained(kViews, call.getTarget());
  return isa<UnpackOp>(op);
}

SmallVector<OpOperand *> readsOf(Value value) {
  SmallVector<OpOperand *> reads;
  SmallVector<Value> aliases = {value};
  while (!aliases.empty()) {
    for (OpOperand &use : aliases.pop_back_val().getUses()) {
      if (isView(use.getOwner()))
        llvm::append_range(aliases, use.getOwner()->getResults());
      else
        reads.push_back(&use);
    }
  }
  return reads;
}

Operation *lastReaderOf(Value value) {
  Operation *last = value.getDefiningOp();
  for (OpOperand *read : readsOf(value)) {
    Operation *reader = last->getBlock()->findAncestorOpInBlock(*read->getOwner());
    if (last->isBeforeInBlock(reader))
      last = reader;
  }
  return last;
}

DenseSet<Value> dependentsOf(func::FuncOp step, function_ref<bool(Operation *)> isSource) {
  DenseSet<Value> dependents;
  step.walk([&](Operation *op) {
    auto depends = [&](Value operand) { return dependents.contains(operand); };
    if (isSource(op) || llvm::any_of(op->getOperands(), depends))
      dependents.insert_range(op->getResults());
  });
  return dependents;
}

DenseSet<Value> dependentsOfWeights(func::FuncOp step) {
  return dependentsOf(step, llvm::IsaPred<ParameterOp, BucketOp>);
}

void eraseDeadOps(func::FuncOp step) {
  step.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (op->getNumResults() > 0 && isOpTriviallyDead(op))
      op->erase();
  });
}

Origin::Origin(Location location) {
  if (auto file = location->findInstanceOf<FileLineColLoc>())
    line = (file.getFilename().getValue() + ":" + Twine(file.getLine())).str();
  if (auto name = location->findInstanceOf<NameLoc>())
    module = name.getName().str();
}

std::string Origin::str() const {
  return line + (line.empty() || module.empty() ? "" : ": ") + module;
}

} // namespace hp
