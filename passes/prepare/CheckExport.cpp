// Needs: any IR that parses.
// Guarantees: one function without arguments or control flow, made of the ops that hp-export
// writes, with one loss, at least one gradient unless it is an evaluation, and one meaning for each
// name. Every later pass relies on that.

#include "ir/dialect/InputFacts.h"
#include "passes/Passes.h"

#include "llvm/ADT/StringSet.h"

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_CHECKEXPORT
#include "passes/Passes.h.inc"

static LogicalResult checkNames(func::FuncOp step) {
  llvm::StringSet<> stateNames;
  llvm::StringMap<Type> inputTypes;
  DenseSet<Value> written;
  for (Operation &op : step.front()) {
    if (isa<ParameterOp, BufferOp>(op)) {
      for (StringRef name : op.getAttrOfType<ArrayAttr>("names").getAsValueRange<StringAttr>())
        if (!stateNames.insert(name).second)
          return op.emitError() << "two tensors have the name '" << name << "'";
    } else if (auto input = dyn_cast<InputOp>(op)) {
      Type global = input.getType().dropEncoding();
      if (inputTypes.try_emplace(input.getName(), global).first->second != global)
        return op.emitError() << "the input '" << input.getName() << "' has two types";
    } else if (isa<GradientOp, AssignOp>(op) && !written.insert(op.getOperand(0)).second) {
      return op.emitOpError("names a tensor that an earlier one named");
    }
  }
  return success();
}

static LogicalResult checkStep(func::FuncOp step) {
  if (!step.getBody().hasOneBlock() || step.getNumArguments() > 0 || step.getNumResults() > 0)
    return step.emitError("a step is one block, without arguments or results");
  for (Operation &op : step.front())
    if (!isa<ParameterOp, BufferOp, ConstantOp, InputOp, SeedOp, AtenOp, PinOp, LossOp, GradientOp,
             AssignOp, func::ReturnOp>(op))
      return op.emitOpError("does not belong in an export; compile the model.mlir of hp-export");
  if (!llvm::hasSingleElement(step.getOps<LossOp>()))
    return step.emitError("a step needs exactly one hp.loss");
  if (step.getOps<GradientOp>().empty() && !isEvaluation(step->getParentOfType<ModuleOp>()))
    return step.emitError("the step has no hp.gradient, so it would train nothing");
  for (GradientOp gradient : step.getOps<GradientOp>())
    if (!isa<FloatType>(gradient.getValue().getType().getElementType()))
      return gradient.emitError("only real floating-point parameters can be trained");
  return checkNames(step);
}

namespace {
struct CheckExport : impl::CheckExportBase<CheckExport> {
  void runOnOperation() override {
    Block &body = *getOperation().getBody();
    if (!llvm::hasSingleElement(body) || !isa<func::FuncOp>(body.front())) {
      getOperation().emitError("expected one function, as in the model.mlir of hp-export");
      return signalPassFailure();
    }
    if (failed(checkStep(cast<func::FuncOp>(body.front()))))
      signalPassFailure();
  }
};
} // namespace

} // namespace hp
