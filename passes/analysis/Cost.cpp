#include "passes/analysis/Cost.h"

using namespace mlir;

namespace hp {

namespace {
/// The shapes of a call's tensors, by argument name. An absent one reads as empty.
struct Shapes {
  AtenOp call;
  bool areLocal = true;

  Shape of(Value value) const {
    return areLocal ? placementOf(value).localShape() : placementOf(value).shape();
  }
  Shape of(StringRef name) {
    auto operand = dyn_cast_if_present<OperandAttr>(call.getArgument(name));
    return operand ? of(call.getOperand(operand.getIndex())) : Shape{0};
  }
  /// The product of the sizes from dimension `first` on.
  double elements(StringRef name, size_t first = 0) {
    double product = 1;
    for (auto [dim, size] : llvm::enumerate(of(name)))
      product *= dim >= first ? static_cast<double>(size) : 1;
    return product;
  }
  /// Counted from the end.
  double size(StringRef name, size_t back) {
    Shape shape = of(name);
    return back < shape.size() ? static_cast<double>(shape[shape.size() - 1 - back]) : 1;
  }
};
} // namespace

static double multiplyAdds(Shapes shapes) {
  AtenOp call = shapes.call;
  StringRef target = call.getTarget();
  if (target == "aten.mm.default" || target == "aten.bmm.default")
    return shapes.elements("self") * shapes.size("mat2", 0);
  if (target == "aten.addmm.default")
    return shapes.elements("mat1") * shapes.size("mat2", 0);
  if (target == "aten.baddbmm.default")
    return shapes.elements("batch1") * shapes.size("batch2", 0);
  if (target == "aten.mv.default" || target == "aten.dot.default")
    return shapes.elements("self");
  // Attention has two products. Its backward recomputes one and adds four. Masked parts count.
  if (target.starts_with("hyperplan.attention"))
    return (target.contains("backward") ? 5 : 2) * shapes.elements("query") * shapes.size("key", 1);
  // mHC projects the streams, and a boundary first mixes them. Each product has two gradients.
  if (target.starts_with("hyperplan.mhc_"))
    return (target.contains("backward") ? 2 : 1) * shapes.elements("x") *
           (shapes.size("phi", 1) + (target.contains("boundary") ? shapes.size("mix", 0) : 0));

  // A convolution applies one filter for each element of its output, or of its input if transposed.
  bool transposed = call.getArgument("transposed") == BoolAttr::get(call.getContext(), true);
  if (target == "aten.convolution.default" && call.getNumResults() == 1) {
    auto outputs = static_cast<double>(ShapedType::getNumElements(shapes.of(call.getResult(0))));
    return (transposed ? shapes.elements("input") : outputs) * shapes.elements("weight", 1);
  }
  if (target == "aten.convolution_backward.default") {
    auto gradients =
        static_cast<double>(llvm::count_if(call.getResults().take_front(2), tensorTypeOf));
    return gradients * shapes.elements(transposed ? "input" : "grad_output") *
           shapes.elements("weight", 1);
  }
  return 0;
}

double flopsOf(Operation *op) {
  auto call = dyn_cast<AtenOp>(op);
  return call ? 2 * multiplyAdds({call}) : 0;
}

double globalFlopsOf(AtenOp call) { return 2 * multiplyAdds({call, /*areLocal=*/false}); }

int64_t sentBytesOf(StartOp start) {
  return start.getStep().sentElements() *
         elementBytes(start.getSource().getType().getElementType());
}

/// Round figures for one core of a server CPU, and for shared memory between two.
static constexpr Speeds kCpuCore{.source = "round figures for one CPU core",
                                 .flopsPerSecond = 5e10,
                                 .narrowFlopsPerSecond = 5e10,
                                 .memoryBytesPerSecond = 2e10,
                                 .linkBytesPerSecond = 5e9,
                                 .secondsPerOp = 2e-6,
                                 .secondsPerCollective = 2e-5};

/// The peaks in NVIDIA's data sheet, without sparsity or TF32, and with NVLink in one direction.
/// The two latencies are round guesses.
static constexpr Speeds kH100{.source = "data sheet of an H100 SXM with NVLink",
                              .flopsPerSecond = 67e12,
                              .narrowFlopsPerSecond = 989e12,
                              .memoryBytesPerSecond = 3.35e12,
                              .linkBytesPerSecond = 450e9,
                              .secondsPerOp = 5e-6,
                              .secondsPerCollective = 2e-5};

const Speeds &Speeds::of(func::FuncOp step) { return targetsCuda(step) ? kH100 : kCpuCore; }

double secondsToSend(int64_t bytes, const Speeds &speeds) {
  return speeds.secondsPerCollective + (static_cast<double>(bytes) / speeds.linkBytesPerSecond);
}

double secondsOf(Operation *op, const Speeds &speeds) {
  if (auto start = dyn_cast<StartOp>(op))
    return secondsToSend(sentBytesOf(start), speeds);
  if (isa<RedistributeOp>(op)) // About a gather or a scatter of the larger side.
    return secondsToSend(std::max(localBytes(op->getOperand(0)), localBytes(op->getResult(0))),
                         speeds);
  if (isView(op) || isa<FusedOp>(op->getParentOp()) ||
      !isa<AtenOp, FusedOp, CollectiveOp, CopyOp, AccumulateOp, SquaredNormOp, AdamWOp>(op))
    return 0;
  int64_t bytes = 0;
  for (Value operand : op->getOperands())
    bytes += localBytes(operand);
  for (Value result : op->getResults())
    bytes += localBytes(result);
  const bool isNarrow = llvm::any_of(op->getOperands(), [](Value operand) {
    return isa<BFloat16Type, Float16Type>(elementOf(operand));
  });
  const double flopsPerSecond = isNarrow ? speeds.narrowFlopsPerSecond : speeds.flopsPerSecond;
  return speeds.secondsPerOp + std::max(flopsOf(op) / flopsPerSecond,
                                        static_cast<double>(bytes) / speeds.memoryBytesPerSecond);
}

} // namespace hp
