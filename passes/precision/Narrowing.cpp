// A float32 trace does not show where its model calls `.float()`, so the graph must tell. Values
// that depend on no weight stay as they are. Of the rest, products are narrow, ops that the table
// does not know are wide, and ordinary arithmetic is narrow unless one of these makes it wide:
//
//   it applies a statistic, by broadcasting a reduced value          x * rstd
//   it computes a statistic, on the way to a wide op                 rsqrt(sum / n + eps)
//   only wide ops read it, as they do all of a loss                  x * x before that sum
//   it is in the backward, and before the first product there        sigmoid(x) - label
//   it is a buffer's next value                                      0.999 * mean + 0.001 * x
//
// An angle that is made of weights and positions is wide too, even if it is a product.
//
// One sweep finds the statistics, a second takes the readers' demands back to the producers, and a
// third settles the ops that follow their operands.

#include "passes/precision/Narrowing.h"

using namespace mlir;

namespace hp {

using enum Treatment::Kind;

static bool isFloat32(Value value) { return isa_and_present<Float32Type>(elementOf(value)); }

static int64_t elementsOf(Value value) { return tensorTypeOf(value).getNumElements(); }

/// Empty for an operand in a list.
static StringRef nameOf(OpOperand &operand) {
  auto call = cast<AtenOp>(operand.getOwner());
  const Attribute wanted = OperandAttr::get(call.getContext(), operand.getOperandNumber());
  for (auto [name, value] : llvm::zip(call.getArgumentNames(), call.getArgumentValues()))
    if (value == wanted)
      return cast<StringAttr>(name).getValue();
  return "";
}

static Treatment treatmentOf(Operation *op) {
  auto call = dyn_cast<AtenOp>(op);
  if (!call)
    return {isa<RedistributeOp>(op) ? Exact : Wide};
  const Treatment &listed = Treatment::of(call.getTarget());
  // Type promotion would not give these the results that narrowing expects.
  auto isForeign = [](Value value) {
    return isa_and_present<Float16Type, Float64Type, ComplexType>(elementOf(value));
  };
  const bool promotes = llvm::any_of(op->getOperands(), isForeign) ||
                        llvm::any_of(op->getResults(), isForeign) ||
                        (listed.kind == Rounding && llvm::none_of(op->getOperands(), isFloat32));
  return listed.kind != Product && promotes ? Treatment() : listed;
}

static bool takesAngles(Operation *op) {
  auto call = dyn_cast<AtenOp>(op);
  return call &&
         llvm::is_contained<StringRef>(
             {"aten.sin.default", "aten.cos.default", "aten.polar.default"}, call.getTarget());
}

bool isFactor(OpOperand &operand) {
  const Treatment treatment = treatmentOf(operand.getOwner());
  return treatment.kind == Product && nameOf(operand) != StringRef(treatment.addend);
}

namespace {
class Analysis {
public:
  explicit Analysis(func::FuncOp step)
      : fromWeights(dependentsOfWeights(step)),
        fromInputs(dependentsOf(step, llvm::IsaPred<InputOp>)) {
    bool isBackward = false;
    for (Operation &op : step.front()) {
      isBackward |= isa<LossOp>(op);
      if (op.getNumResults() > 0 && fromWeights.contains(op.getResult(0)))
        survey(&op, isBackward);
    }
    for (Operation &op : llvm::reverse(step.front()))
      if (nodes.contains(&op) && !isView(&op))
        hearReaders(&op);
    for (Operation &op : step.front())
      if (nodes.contains(&op))
        settle(&op);
  }

  Narrowing result;

private:
  /// What an op asks of its operands. A comparison or a gradient takes either type.
  enum class Demand : uint8_t { Either, Narrowed, Widened };

  /// An op that depends on a weight.
  struct Node {
    Treatment treatment;
    bool isBackward = false;
    /// It is in the backward, and reads a product's result there, however indirectly.
    bool followsProduct = false;
    /// Whatever its readers ask.
    bool staysWide = false;
    /// Made of weights alone, for an angle or for a kernel that takes them in float32.
    bool isKeptWeight = false;
    /// It is an angle, or goes into one with no product on the way.
    bool feedsAngle = false;
    /// An operand depends on both a weight and an input.
    bool readsActivation = false;
    Demand demand = Demand::Either;
  };

  bool isStatistic(Value value) const { return statistics.contains(sourceOf(value)); }
  bool isCoefficient(Value value) const { return coefficients.contains(sourceOf(value)); }

  static bool isWideAngle(const Node &node) { return node.feedsAngle && !node.readsActivation; }

  static bool keeps(const Node &node, OpOperand &operand) {
    return node.treatment.kind == Product && node.treatment.keepsArgument(nameOf(operand));
  }

  void survey(Operation *op, bool isBackward) {
    Node node{.treatment = treatmentOf(op), .isBackward = isBackward};
    const Treatment::Kind kind = node.treatment.kind;
    node.followsProduct =
        isBackward && (kind == Product || llvm::any_of(op->getOperands(), [&](Value operand) {
                         return nodes.lookup(operand.getDefiningOp()).followsProduct;
                       }));
    node.readsActivation = llvm::any_of(op->getOperands(), [&](Value operand) {
      return fromWeights.contains(operand) && fromInputs.contains(operand);
    });
    node.staysWide = kind == Wide || (isBackward && !node.followsProduct);
    if (kind == Product)
      surveyProduct(op, node);
    else if (!isView(op))
      for (Value value : llvm::make_filter_range(op->getResults(), isFloat32))
        surveyResult(value, node);
    nodes[op] = node;
  }

  void surveyProduct(Operation *op, Node &node) {
    for (OpOperand &operand : op->getOpOperands())
      node.staysWide |= isCoefficient(operand.get()) && !keeps(node, operand);
    for (OpResult value : op->getResults()) {
      if (node.treatment.keepsResult(value.getResultNumber())) {
        statistics.insert(value);
        coefficients.insert(value);
      }
    }
  }

  void surveyResult(Value value, Node &node) {
    bool reduces = false, derives = false, hasOrdinaryOperand = false;
    for (Value operand : llvm::make_filter_range(value.getDefiningOp()->getOperands(), isFloat32)) {
      if (node.treatment.kind == Exact) {
        derives |= isStatistic(operand);
        if (isCoefficient(operand))
          coefficients.insert(value);
        continue;
      }
      reduces |= elementsOf(operand) > elementsOf(value);
      if (!isStatistic(operand))
        hasOrdinaryOperand |= fromWeights.contains(operand) && fromInputs.contains(operand);
      else if (std::min(elementsOf(operand), elementsOf(sourceOf(operand))) < elementsOf(value))
        node.staysWide = true;
      else
        derives = true;
    }
    if (reduces || (derives && !hasOrdinaryOperand))
      statistics.insert(value);
  }

  void hearReaders(Operation *op) {
    Node &node = nodes.find(op)->second;
    bool hasNarrowReader = false, hasWideReader = false;
    for (Value value : llvm::make_filter_range(op->getResults(), isFloat32)) {
      for (OpOperand *read : readsOf(value)) {
        // The loss and the buffers have no node, and are wide.
        const Node reader = nodes.lookup(read->getOwner());
        Demand demand = isa<LossOp, AssignOp>(read->getOwner()) ? Demand::Widened : reader.demand;
        if (keeps(reader, *read))
          demand = Demand::Widened;
        node.feedsAngle |= takesAngles(read->getOwner()) ||
                           (reader.feedsAngle && reader.treatment.kind != Product);
        if (node.treatment.kind != Product) {
          const bool isKept = keeps(reader, *read) || reader.isKeptWeight || isWideAngle(reader);
          node.isKeptWeight |= isKept && !fromInputs.contains(value);
          node.staysWide |=
              isa<AssignOp>(read->getOwner()) || (demand == Demand::Widened && isStatistic(value));
        }
        // The backward takes a saved value as the forward has left it.
        if (reader.isBackward && !node.isBackward)
          continue;
        hasNarrowReader |= demand == Demand::Narrowed;
        hasWideReader |= demand == Demand::Widened;
      }
    }
    node.staysWide |= isWideAngle(node);
    if (node.treatment.kind != Wide && llvm::none_of(op->getResults(), isFloat32))
      node.demand = Demand::Either;
    else if (node.staysWide || node.isKeptWeight)
      node.demand = Demand::Widened;
    else if (node.treatment.kind == Product || hasNarrowReader)
      node.demand = Demand::Narrowed;
    else if (hasWideReader)
      node.demand = Demand::Widened;
  }

  bool isNarrow(Value value) const {
    return result.values.contains(value) || elementOf(value).isBF16();
  }

  bool narrows(Operation *op, const Node &node) const {
    if (isa<ParameterOp>(op))
      return !node.isKeptWeight && !llvm::all_of(op->getUsers(), llvm::IsaPred<GradientOp>);
    bool readsNarrow = false, readsWide = false, readsWideOfWeights = false;
    for (Value operand : op->getOperands()) {
      const bool isWide = isFloat32(operand) && !isNarrow(operand);
      readsNarrow |= isNarrow(operand);
      readsWide |= isWide;
      readsWideOfWeights |= isWide && fromWeights.contains(operand);
    }
    if (isView(op))
      return readsNarrow;
    // Wide terms are not rounded just before they are summed.
    if (isa<RedistributeOp>(op))
      return readsNarrow || (node.demand == Demand::Narrowed &&
                             placementOf(op->getOperand(0)).partialAxes().empty());
    if (node.demand != Demand::Either)
      return node.demand == Demand::Narrowed ||
             (node.treatment.kind == Exact && readsNarrow && !readsWide);
    // A value must still equal its own maximum, if only one of the two has been rounded.
    if (llvm::none_of(op->getResults(), isFloat32))
      return readsNarrow;
    return !readsWideOfWeights;
  }

  void settle(Operation *op) {
    const Node &node = nodes.find(op)->second;
    if (!narrows(op, node))
      return;
    for (OpOperand &operand : op->getOpOperands())
      if (isFloat32(operand.get()) && !keeps(node, operand))
        result.reads.insert(&operand);
    for (OpResult value : op->getResults())
      if (isFloat32(value) && !node.treatment.keepsResult(value.getResultNumber()))
        result.values.insert(value);
  }

  DenseSet<Value> fromWeights, fromInputs;
  DenseMap<Operation *, Node> nodes;
  /// Results of reductions, and what is computed from those alone. No views are listed.
  DenseSet<Value> statistics;
  /// Statistics that a kernel yields in float32, such as mHC's. Even a product leaves them so.
  DenseSet<Value> coefficients;
};
} // namespace

Narrowing Narrowing::of(func::FuncOp step) { return Analysis(step).result; }

} // namespace hp
