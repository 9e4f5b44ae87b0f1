#include "passes/memory/Layouts.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace hp {

Order orderOf(OpResult root) {
  if (auto orders = root.getOwner()->getAttrOfType<ArrayAttr>(attr::kOrders))
    return cast<DenseI64ArrayAttr>(orders[root.getResultNumber()]).asArrayRef().vec();
  return rowMajorOrder(placementOf(root).dims().size());
}

bool makesRoots(Operation *op) {
  return op->getNumResults() > 0 && !isView(op) && !isa<WaitOp, MicrobatchesOp>(op);
}

bool needsRowMajor(Operation *op) {
  if (auto collective = dyn_cast<CollectiveOp>(op))
    return communicates(collective.getStep().kind);
  return isa<StartOp, SquaredNormOp, AdamWOp, UnpackOp>(op);
}

static std::optional<size_t> dimOf(AtenOp view, size_t rank) {
  int64_t dim = view.getInteger("dim").value_or(0);
  dim += dim < 0 ? static_cast<int64_t>(rank) : 0;
  return dim >= 0 && std::cmp_less(dim, rank) ? std::optional<size_t>(dim) : std::nullopt;
}

/// The strides of a view with the local shape `shape`; nothing if the call makes no sense.
static std::optional<Shape> stridesOf(AtenOp view, const Strided &source, const Shape &shape) {
  StringRef target = view.getTarget();
  Shape strides = source.strides;
  if (target == "aten.reshape.default") {
    std::optional<Strided> reshaped = source.reshaped(shape);
    return reshaped ? std::optional(reshaped->strides) : std::nullopt;
  }
  if (target == "aten.permute.default") {
    auto dims = view.getIntegers("dims");
    if (!dims || dims->size() != strides.size() || !isPermutationVector(*dims))
      return std::nullopt;
    return ArrayRef<int64_t>(applyPermutation(ArrayRef(strides), *dims)).vec();
  }
  if (target == "aten.expand.default") {
    Shape expanded(shape.size());
    for (auto [stride, size, old] : llvm::zip(llvm::reverse(expanded), llvm::reverse(source.shape),
                                              llvm::reverse(source.strides)))
      stride = size == 1 ? 0 : old;
    return expanded;
  }
  std::optional<size_t> dim = dimOf(view, strides.size());
  if (!dim)
    return std::nullopt;
  if (target == "aten.select.int")
    strides.erase(strides.begin() + static_cast<ptrdiff_t>(*dim));
  else
    strides[*dim] *= view.getInteger("step").value_or(1);
  return strides;
}

std::optional<Layouts> Layouts::of(func::FuncOp step) {
  Layouts layouts;
  WalkResult walk = step.walk([&](Operation *op) -> WalkResult {
    if (!layouts.suits(op))
      return op->emitOpError("needs a copy of its operand; run --hp-assign-layouts first");
    return layouts.add(op);
  });
  return walk.wasInterrupted() ? std::nullopt : std::optional(std::move(layouts));
}

bool Layouts::suits(Operation *op) const {
  if (needsRowMajor(op))
    return llvm::all_of(op->getOperands(),
                        [&](Value value) { return (*this)[value].isRowMajor(); });
  auto call = dyn_cast<AtenOp>(op);
  if (!call || !isView(op) || call.getTarget() != "aten.reshape.default")
    return true;
  return llvm::all_of(op->getResults(), [&](Value result) {
    return (*this)[op->getOperand(0)].reshaped(placementOf(result).localShape()).has_value();
  });
}

LogicalResult Layouts::add(Operation *op) {
  for (OpResult result : op->getResults()) {
    Shape shape = placementOf(result).localShape();
    Layout layout;
    if (makesRoots(op)) {
      layout = {Strided::dense(shape, orderOf(result)), result};
    } else if (auto loop = dyn_cast<MicrobatchesOp>(op)) {
      layout = (*this)[loop.getBody()->back().getOperand(result.getResultNumber())];
    } else {
      layout = (*this)[op->getOperand(0)];
    }
    if (isa<UnpackOp>(op)) {
      layout = {Strided::dense(shape, rowMajorOrder(shape.size())), layout.root, false};
    } else if (isView(op)) {
      std::optional<Shape> strides = stridesOf(cast<AtenOp>(op), layout, shape);
      if (!strides || strides->size() != shape.size())
        return op->emitOpError("has arguments or types that do not fit its operand");
      bool keepsAll = ShapedType::getNumElements(shape) == ShapedType::getNumElements(layout.shape);
      layout = {{shape, *strides}, layout.root, layout.coversRoot && keepsAll};
    }
    layouts[result] = std::move(layout);
  }
  return success();
}

} // namespace hp
