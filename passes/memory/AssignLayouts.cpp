// Needs: final placements.
// Guarantees: every reshape is a view, and collectives and calls that do not follow strides get
// row-major operands. An op that can write any layout writes the one that a later reshape,
// collective or bucket wants, and otherwise its operand's. An `hp.copy` is added only where neither
// helps.
//
//   %0 = mul(...) : [2, 4, 16, 8]               %0 = mul(...) {hp.orders = [[0, 2, 1, 3]]}
//   %1 = permute(%0, [0, 2, 1, 3])       =>     ...and no copy
//   %2 = reshape(%1, [32, 32])

#include "passes/Passes.h"
#include "passes/memory/Layouts.h"
#include "passes/sharding/rules/Rule.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Iterators.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_ASSIGNLAYOUTS
#include "passes/Passes.h.inc"

using Wishes = DenseMap<Value, Order>;

static Shape withoutOnes(Value value) {
  Shape shape = placementOf(value).localShape();
  std::erase(shape, 1);
  return shape;
}

/// Whether some order of its operand would force the reshape to copy.
static bool mergesDimensions(AtenOp reshape) {
  Shape from = withoutOnes(reshape.getOperand(0));
  Order reversed = rowMajorOrder(from.size());
  std::ranges::reverse(reversed);
  return !Strided::dense(from, reversed).reshaped(withoutOnes(reshape.getResult(0)));
}

/// The order that `op` would like its operands to have.
static std::optional<Order> wishOf(Operation *op, Value operand, const Wishes &wishes) {
  Order rowMajor = rowMajorOrder(placementOf(operand).dims().size());
  if (needsRowMajor(op) || isa<PackOp>(op))
    return rowMajor;
  auto view = dyn_cast<AtenOp>(op);
  if (!view || !isView(op) || op->getNumResults() != 1)
    return std::nullopt;
  auto later = wishes.find(op->getResult(0));
  if (view.getTarget() == "aten.reshape.default" &&
      (mergesDimensions(view) || (later != wishes.end() && llvm::is_sorted(later->second))))
    return rowMajor;
  auto dims = view.getIntegers("dims");
  if (!dims || later == wishes.end() || dims->size() != later->second.size() ||
      dims->size() != rowMajor.size() || !isPermutationVector(*dims))
    return std::nullopt;
  return ArrayRef<int64_t>(applyPermutation(*dims, later->second)).vec();
}

static Wishes gatherWishes(func::FuncOp step) {
  Wishes wishes;
  step.walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    for (Value operand : op->getOperands())
      if (std::optional<Order> wish = wishOf(op, operand, wishes))
        wishes[operand] = std::move(*wish);
  });
  return wishes;
}

/// What PyTorch would choose: the order of the first operand that spans the result.
static std::optional<Order> followOperands(AtenOp call, const Layouts &layouts) {
  Shape shape = placementOf(call.getResult(0)).localShape();
  bool joins = call.getTarget() == "aten.cat.default";
  for (Value operand : call.getOperands()) {
    const Layout &layout = layouts[operand];
    if (!layout.isBroadcast() &&
        (joins ? layout.shape.size() == shape.size() : layout.shape == shape))
      return layout.order();
  }
  return std::nullopt;
}

/// Row-major is also the guess for ops that choose their own layout. If one chooses another, the
/// runtime copies its result.
static std::optional<Order> chooseOrder(AtenOp call, OpResult result, const Layouts &layouts,
                                        const Wishes &wishes) {
  StringRef target = call.getTarget();
  if (target.starts_with("hyperplan.attention")) { // Positions, then heads.
    Order order = rowMajorOrder(placementOf(result).dims().size());
    if (order.size() >= 3)
      std::swap(order[1], order[2]);
    return order;
  }
  bool follows = rules::isPointwise(target) || target == "aten.cat.default";
  bool isProduct = target == "aten.mm.default" || target == "aten.addmm.default";
  if (auto wish = wishes.find(result); wish != wishes.end() && (follows || isProduct))
    return wish->second;
  return follows && call.getNumResults() == 1 ? followOperands(call, layouts) : std::nullopt;
}

static void assignOrders(AtenOp call, const Layouts &layouts, const Wishes &wishes) {
  SmallVector<Attribute> orders;
  bool allRowMajor = true;
  for (OpResult result : call.getResults()) {
    Order order = chooseOrder(call, result, layouts, wishes)
                      .value_or(rowMajorOrder(placementOf(result).dims().size()));
    allRowMajor &= llvm::is_sorted(order);
    orders.push_back(DenseI64ArrayAttr::get(call.getContext(), order));
  }
  if (!allRowMajor)
    call->setAttr(attr::kOrders, ArrayAttr::get(call.getContext(), orders));
}

namespace {
struct AssignLayouts : impl::AssignLayoutsBase<AssignLayouts> {
  void runOnOperation() override {
    Wishes wishes = gatherWishes(getOperation());
    Layouts layouts;
    DenseMap<std::pair<Value, Block *>, Value> copies;
    WalkResult walk = getOperation().walk([&](Operation *op) -> WalkResult {
      if (isa<TaskOp>(op)) // Tasks run in another order than they stand in.
        copies.clear();
      for (OpOperand &operand : op->getOpOperands()) {
        if (layouts.suits(operand))
          continue;
        Value &copy = copies[{operand.get(), op->getBlock()}];
        if (!copy)
          copy = OpBuilder(op).create<CopyOp>(op->getLoc(), operand.get());
        operand.set(copy);
        if (failed(layouts.add(copy.getDefiningOp())))
          return WalkResult::interrupt();
      }
      if (auto call = dyn_cast<AtenOp>(op); call && makesRoots(op))
        assignOrders(call, layouts, wishes);
      return layouts.add(op);
    });
    if (walk.wasInterrupted())
      signalPassFailure();
  }
};
} // namespace

} // namespace hp
