// Needs: the `hp.expects` of propagation.
// Guarantees: none is left, nor any `hp.pin`, and each operand has the placement that was expected
// of it. A value reaches each placement once, from an earlier copy where that sends nothing. An
// input is simply read again, as every rank has the data.
//
//   hp.loss %l {hp.expects = [<[]>]} : [], sum [dp(2)]
//     =>  %whole = hp.redistribute %l : [], sum [dp(2)] -> []
//         hp.loss %whole

#include "passes/Passes.h"
#include "passes/analysis/Step.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_INSERTREDISTRIBUTIONS
#include "passes/Passes.h.inc"

/// Whether `to` only adds spatial axes to `from`.
static bool isPartOf(const Placement &to, const Placement &from) {
  auto agrees = [&](const Axis &axis) { return from.along(axis.name) == to.along(axis.name); };
  return from.along(kTimeAxis) == to.along(kTimeAxis) && llvm::all_of(axesOf(from), agrees);
}

/// `copies` holds the value itself, and then its conversions so far.
static Value convert(SmallVectorImpl<Value> &copies, const Placement &wanted, Operation *user) {
  Value source = copies.front();
  RankedTensorType type = placedType(source, wanted);
  if (auto *same = llvm::find_if(copies, [&](Value copy) { return copy.getType() == type; });
      same != copies.end())
    return *same;
  OpBuilder builder(user);
  if (auto input = source.getDefiningOp<InputOp>(); input && wanted.partialAxes().empty())
    return copies.emplace_back(builder.create<InputOp>(input.getLoc(), type, input.getName()));
  if (auto *wider =
          llvm::find_if(copies, [&](Value copy) { return isPartOf(wanted, placementOf(copy)); });
      wider != copies.end())
    source = *wider;
  // The model's line is the user's, unless that is only the step's output.
  Location location = isa<AtenOp, PinOp>(user) ? user->getLoc() : source.getLoc();
  return copies.emplace_back(builder.create<RedistributeOp>(location, type, source));
}

namespace {
struct InsertRedistributions : impl::InsertRedistributionsBase<InsertRedistributions> {
  void runOnOperation() override {
    DenseMap<Value, SmallVector<Value>> copies;
    for (Operation &op : getOperation().front()) {
      auto expects = cast_if_present<ArrayAttr>(op.removeAttr(attr::kExpects));
      if (!expects)
        continue;
      for (auto [operand, wanted] :
           llvm::zip_equal(op.getOpOperands(), expects.getAsRange<PlacementAttr>())) {
        auto known = copies.try_emplace(operand.get(), 1, operand.get()).first;
        operand.set(convert(known->second, wanted.getValue(), &op));
      }
    }
    for (PinOp pin : getOperation().getOps<PinOp>())
      if (pin.getSource().getType() == pin.getType())
        pin.replaceAllUsesWith(pin.getSource());
    eraseDeadOps(getOperation());
  }
};
} // namespace

} // namespace hp
