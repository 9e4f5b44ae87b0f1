// Needs: explicit redistributions, and parameters that are not in buckets yet.
// Guarantees: the function has an `hp.reduce_dtype`, and each redistribution that sums narrow terms
// does so in that type. With a `param-dtype` of bf16, the ops and parameters that Narrowing.cpp
// picks have that type, and those parameters an `hp.master`. A gradient keeps the type that it is
// computed in. The passes that reduce and store gradients cast them.
//
//   %w = hp.parameter ["w"] : f32            %w = hp.parameter ["w"] {hp.master = f32} : bf16
//   %y = mm(%x, %w) : f32, sum [tp(2)]       %y = mm(cast(%x), %w) : bf16, sum [tp(2)]
//   %z = hp.redistribute %y : f32      =>    %z = hp.redistribute cast(%y) : f32
//   silu(%z) : f32                           silu(cast(%z)) : bf16

#include "passes/Passes.h"
#include "passes/precision/Narrowing.h"

#include "llvm/ADT/StringSwitch.h"

#include <cmath>

using namespace mlir;

namespace hp {

#define GEN_PASS_DEF_MIXPRECISION
#include "passes/Passes.h.inc"

/// The largest finite bfloat16. That of float32, which masks are made of, would round to infinity.
static constexpr double kLargest = 0x1.fep127;

static bool overflows(double number) {
  return std::isfinite(number) && std::abs(number) > kLargest;
}

static bool overflows(Attribute value) {
  if (auto number = dyn_cast<FloatAttr>(value))
    return overflows(number.getValueAsDouble());
  auto elements = dyn_cast<DenseFPElementsAttr>(value);
  return elements && elements.getElementType().isF32() &&
         llvm::any_of(elements.getValues<float>(), [](float each) { return overflows(each); });
}

/// Whether the op may bring in a finite number that is too large for bfloat16.
static bool mayOverflow(Operation *op) {
  if (auto call = dyn_cast<AtenOp>(op))
    return llvm::any_of(call.getArgumentValues(), [](Attribute each) { return overflows(each); });
  if (auto constant = dyn_cast<ConstantOp>(op))
    return overflows(constant.getValue());
  if (auto buffer = dyn_cast<BufferOp>(op); buffer && buffer.getInitialAttr())
    return overflows(buffer.getInitialAttr());
  return isa<BufferOp, InputOp>(op) && isa<FloatType>(elementOf(op->getResult(0)));
}

/// Makes the call's numbers fit bfloat16, and has it yield that if it names its result's type.
static void narrowArguments(AtenOp call, bool narrowsResults) {
  Builder builder(call);
  for (auto [name, value] :
       llvm::zip(call.getArgumentNames().getAsValueRange<StringAttr>(), call.getArgumentValues())) {
    if (auto number = dyn_cast<FloatAttr>(value); number && overflows(number))
      call.setArgument(name,
                       builder.getF64FloatAttr(std::copysign(kLargest, number.getValueAsDouble())));
    else if (narrowsResults && value == TypeAttr::get(builder.getF32Type()))
      call.setArgument(name, TypeAttr::get(builder.getBF16Type()));
  }
}

/// Bounds the finite elements by what bfloat16 holds, and leaves infinities as they are.
static Value saturate(Value value, OpBuilder &builder, Location location) {
  auto call = [&](Type type, StringRef target, ArrayRef<NamedArgument> arguments) {
    return builder.create<AtenOp>(location, type, target, arguments).getResult(0);
  };
  const Attribute lowest = builder.getF64FloatAttr(-kLargest),
                  highest = builder.getF64FloatAttr(kLargest);
  Value bounded = call(value.getType(), "aten.clamp.default",
                       {{"self", value}, {"min", lowest}, {"max", highest}});
  Value isInfinite = call(placedType(builder.getI1Type(), placementOf(value)), "aten.isinf.default",
                          {{"self", value}});
  return call(value.getType(), "aten.where.self",
              {{"condition", isInfinite}, {"self", value}, {"other", bounded}});
}

static bool sums(RedistributeOp op) {
  const Placement from = placementOf(op.getSource()), to = placementOf(op.getResult());
  return llvm::is_contained({Reduction::Sum, Reduction::Average}, from.reduction()) &&
         llvm::any_of(from.partialAxes(), [&](const Axis &axis) {
           return !llvm::is_contained(to.partialAxes(), axis);
         });
}

static void setElement(Value value, Type element) {
  value.setType(placedType(element, placementOf(value)));
}

namespace {
/// Gives each op its types in turn, and casts the operands that have others.
class Rewriter {
public:
  /// `narrow` is float32 if only reductions are to change.
  Rewriter(func::FuncOp step, const Narrowing &narrowing, Type narrow)
      : step(step), narrowing(narrowing), narrow(narrow), fromWeights(dependentsOfWeights(step)),
        fromInputs(dependentsOf(step, llvm::IsaPred<InputOp>)),
        fromExtremes(dependentsOf(step, mayOverflow)) {}

  void run() {
    for (Operation &op : llvm::make_early_inc_range(step.front())) {
      if (isView(&op)) {
        for (Value result : op.getResults())
          retype(result, elementOf(op.getOperand(0)));
      } else if (auto redistribute = dyn_cast<RedistributeOp>(op)) {
        rewrite(redistribute);
      } else if (!isa<GradientOp>(op)) {
        rewrite(&op);
      }
      // The backward widens again, so that what it keeps is narrow, and weights can be resharded.
      if (isa<LossOp>(op))
        widened.clear();
    }
    for (AtenOp call : step.getOps<AtenOp>())
      if (isCast(call) && call.getOperand(0).getType() == call.getType(0))
        call.getResult(0).replaceAllUsesWith(call.getOperand(0));
    eraseDeadOps(step);
  }

private:
  Type exportedElementOf(Value value) const { return exported.lookup_or(value, elementOf(value)); }

  Type wantedBy(OpOperand &operand) const {
    return narrowing.reads.contains(&operand) ? narrow : exportedElementOf(operand.get());
  }

  void retype(Value value, Type element) {
    if (!tensorTypeOf(value) || elementOf(value) == element)
      return;
    exported[value] = elementOf(value);
    setElement(value, element);
  }

  void rewrite(RedistributeOp op) {
    OpOperand &source = op.getSourceMutable();
    Type element = wantedBy(source);
    if ((narrowing.reads.contains(&source) || isa<BFloat16Type, Float16Type>(element)) && sums(op))
      element = reductionTypeOf(step, element);
    source.set(convert(source.get(), element, op, /*mayBeMask=*/false));
    retype(op.getResult(), element);
  }

  void rewrite(Operation *op) {
    recountFallback(op);
    bool narrowsOperands = false, narrowsResults = false;
    for (OpOperand &operand : op->getOpOperands()) {
      narrowsOperands |= narrowing.reads.contains(&operand);
      if (const Type wanted = wantedBy(operand); wanted != elementOf(operand.get()))
        operand.set(convert(operand.get(), wanted, op, /*mayBeMask=*/!isFactor(operand)));
    }
    for (Value result : op->getResults()) {
      if (narrowing.values.contains(result)) {
        narrowsResults = true;
        retype(result, narrow);
      }
    }
    if (auto call = dyn_cast<AtenOp>(op);
        call && narrow.isBF16() && (narrowsOperands || narrowsResults))
      narrowArguments(call, narrowsResults);
  }

  /// What a call without a rule gathers may now be narrower.
  void recountFallback(Operation *op) const {
    auto counted = op->getAttrOfType<IntegerAttr>(attr::kFallback);
    if (!counted)
      return;
    int64_t bytes = counted.getInt();
    for (Value operand : op->getOperands())
      if (operand.getDefiningOp<RedistributeOp>())
        bytes += tensorTypeOf(operand).getNumElements() *
                 (elementBytes(elementOf(operand)) - elementBytes(exportedElementOf(operand)));
    op->setAttr(attr::kFallback, Builder(op).getI64IntegerAttr(std::max<int64_t>(bytes, 0)));
  }

  Value convert(Value value, Type element, Operation *user, bool mayBeMask) {
    if (elementOf(value) == element)
      return value;
    const bool widens = elementBytes(element) > elementBytes(elementOf(value));
    const bool saturates = mayBeMask && element.isBF16() && fromExtremes.contains(value) &&
                           !fromWeights.contains(value);
    DenseMap<Value, Value> &narrowed = saturates ? saturated : rounded;
    DenseMap<Value, Value> &copies = widens ? widened : narrowed;
    if (Value known = copies.lookup(value))
      return known;

    Operation *op = value.getDefiningOp();
    OpBuilder builder(user);
    Location location = user->getLoc();
    Value copy;
    if (auto call = value.getDefiningOp<AtenOp>();
        call && call.getTarget() == "aten.full.default" && element.isBF16()) {
      copy = builder.clone(*op)->getResult(0);
      setElement(copy, element);
      narrowArguments(copy.getDefiningOp<AtenOp>(), /*narrowsResults=*/true);
    } else if (op && isBestCastBefore(op)) {
      Value source = convert(op->getOperand(0), element, user, mayBeMask);
      copy = builder.clone(*op)->getResult(0);
      copy.getDefiningOp()->setOperand(0, source);
      setElement(copy, element);
    } else {
      // An activation is rounded at once, so that the wide one ends early and stays on its stage.
      if (!widens && fromWeights.contains(value) && fromInputs.contains(value)) {
        builder.setInsertionPointAfterValue(value);
        location = value.getLoc();
      }
      const bool isBounded = saturates && placementOf(value).partialAxes().empty();
      copy = castTo(element, isBounded ? saturate(value, builder, location) : value, builder,
                    location);
    }
    return copies[value] = copy;
  }

  /// Whether the op only rearranges or repeats its operand, whose one cast then serves all views.
  bool isBestCastBefore(Operation *op) const {
    if (auto redistribute = dyn_cast<RedistributeOp>(op))
      return !fromWeights.contains(redistribute.getResult()) &&
             placementOf(redistribute.getSource()).partialAxes().empty();
    return isView(op) && op->getNumResults() == 1 &&
           tensorTypeOf(op->getOperand(0)).getNumElements() <=
               tensorTypeOf(op->getResult(0)).getNumElements();
  }

  func::FuncOp step;
  const Narrowing &narrowing;
  Type narrow;
  DenseSet<Value> fromWeights, fromInputs, fromExtremes;
  /// The element types that values had before they were changed.
  DenseMap<Value, Type> exported;
  /// The casts so far.
  DenseMap<Value, Value> widened, rounded, saturated;
};

struct MixPrecision : impl::MixPrecisionBase<MixPrecision> {
  using Base::Base;

  /// Null, with a message, unless it names float32 or bfloat16.
  Type parse(StringRef flag, StringRef spelling) {
    const std::string lowered = spelling.trim().lower();
    StringRef name = lowered;
    name.consume_front("torch.");
    Type type = llvm::StringSwitch<Type>(name)
                    .Cases("f32", "fp32", "float32", "float", Float32Type::get(&getContext()))
                    .Cases("bf16", "bfloat16", BFloat16Type::get(&getContext()))
                    .Default(nullptr);
    if (!type)
      emitError(UnknownLoc::get(&getContext()))
          << flag << " is 'bf16' or 'f32', not '" << spelling << "'";
    return type;
  }

  static LogicalResult checkParameters(func::FuncOp step, Type wanted) {
    for (ParameterOp parameter : step.getOps<ParameterOp>()) {
      const Type element = elementOf(parameter);
      if (!isa<FloatType>(element) || element.isF32() || element == wanted)
        continue;
      InFlightDiagnostic error = emitError(UnknownLoc::get(step.getContext()));
      error << "the parameter '" << parameter.getFirstName() << "' was exported in " << element
            << ", so it cannot compute in " << wanted << " beside float32 master weights";
      error.attachNote() << "export the model in float32, or drop --param-dtype";
      return error;
    }
    return success();
  }

  LogicalResult mix(func::FuncOp step) {
    const Type wide = Float32Type::get(&getContext());
    const Type reduced = parse("--reduce-dtype", reduceDtype);
    if (!reduced)
      return failure();
    step->setAttr(attr::kReduceDtype, TypeAttr::get(reduced));
    Type computed = wide;
    if (!paramDtype.empty()) {
      computed = parse("--param-dtype", paramDtype);
      if (!computed || failed(checkParameters(step, computed)))
        return failure();
      step->setAttr(attr::kParamDtype, TypeAttr::get(computed));
    }

    const Narrowing narrowing =
        computed == wide && reduced == wide ? Narrowing() : Narrowing::of(step);
    auto isNarrowed = [&](ParameterOp each) { return narrowing.values.contains(each.getResult()); };
    // A model that was traced in bfloat16 has shown its own casts, and they are kept.
    const bool narrows = llvm::any_of(step.getOps<ParameterOp>(), isNarrowed);
    Rewriter(step, narrowing, narrows ? computed : wide).run();
    for (ParameterOp parameter : step.getOps<ParameterOp>()) {
      const bool isTrained = llvm::any_of(parameter->getUsers(), [&](Operation *user) {
        return isa<GradientOp>(user) && user->getOperand(0) == parameter.getResult();
      });
      if (computed.isBF16() && elementOf(parameter).isBF16() &&
          (isNarrowed(parameter) || isTrained))
        parameter->setAttr(attr::kMaster, TypeAttr::get(wide));
    }
    return success();
  }

  void runOnOperation() override {
    if (failed(mix(getOperation())))
      signalPassFailure();
  }
};
} // namespace

} // namespace hp
