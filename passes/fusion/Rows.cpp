#include "passes/fusion/Rows.h"

#include "passes/fusion/NestBuilder.h"

#include <limits>

using namespace mlir;

namespace hp::fusion {
namespace {

class RowWriter {
public:
  RowWriter(AtenOp call, ArrayRef<unsigned> operands, int64_t length, std::vector<Node> &nodes)
      : call(call), operands(operands), length(length), nodes(nodes),
        f32(Float32Type::get(call.getContext())) {}

  unsigned write(RowCall kind, unsigned result) {
    const unsigned x = operand(0);
    switch (kind) {
    case RowCall::Sum:
      return sum(x);
    case RowCall::Mean:
      return mean(x);
    case RowCall::Max:
      return max(x);
    case RowCall::Softmax:
      return softmax(x);
    case RowCall::SafeSoftmax:
      return safeSoftmax(x);
    case RowCall::LogSoftmax: {
      const unsigned shifted = sub(x, max(x));
      return sub(shifted, apply("aten.log.default", {sum(exp(shifted))}));
    }
    case RowCall::SoftmaxBackward: {
      const unsigned y = operand(1);
      return mul(y, sub(x, sum(mul(x, y))));
    }
    case RowCall::LogSoftmaxBackward: {
      const unsigned probability = exp(operand(1));
      return sub(x, mul(probability, sum(x)));
    }
    case RowCall::RmsNorm: {
      const unsigned scale = scaleOf(x);
      if (result == 1)
        return scale;
      const unsigned normalized = mul(x, scale);
      return mul(normalized, operand(1));
    }
    case RowCall::LayerNorm:
      return layerNorm(x, result);
    case RowCall::LayerNormBackward:
      return layerNormBackward(x);
    }
    llvm_unreachable("unknown row call");
  }

  unsigned convert(unsigned node, Type type) {
    if (nodes[node].type == type)
      return node;
    return applyCall("aten._to_copy.default", type, {{"self", node}},
                     {{"dtype", TypeAttr::get(type)}});
  }

private:
  unsigned operand(unsigned number) { return convert(operands[number], f32); }

  std::optional<unsigned> argument(StringRef name) {
    auto tensor = dyn_cast_if_present<OperandAttr>(call.getArgument(name));
    return tensor ? std::optional(operand(tensor.getIndex())) : std::nullopt;
  }

  unsigned constant(double number) {
    return intern(nodes, {.kind = Node::Kind::Constant, .type = f32, .number = number});
  }

  unsigned apply(StringRef target, std::vector<unsigned> inputs) {
    return intern(nodes, {.kind = Node::Kind::Apply,
                          .type = f32,
                          .inputs = std::move(inputs),
                          .formula = floatFormula(target, call.getContext())});
  }

  /// For calls with other types than float32. Their formulas are taken from a call that is made
  /// only for that.
  unsigned applyCall(StringRef target, Type type, ArrayRef<std::pair<StringRef, unsigned>> tensors,
                     SmallVector<NamedArgument> arguments = {}) {
    Block scratch;
    for (auto [name, node] : llvm::reverse(tensors))
      arguments.insert(
          arguments.begin(),
          {name, scratch.addArgument(RankedTensorType::get({1}, nodes[node].type), call.getLoc())});
    OpBuilder builder(call.getContext());
    builder.setInsertionPointToEnd(&scratch);
    const Type result = RankedTensorType::get({1}, type);
    std::optional<FormulaCall> formula =
        formulaOf(builder.create<AtenOp>(call.getLoc(), result, target, ArrayRef(arguments)));
    if (!formula)
      llvm::report_fatal_error("there is no formula for " + target);
    Node node{.kind = Node::Kind::Apply, .type = type, .formula = formula->formula};
    for (const FormulaInput &input : formula->inputs)
      node.inputs.push_back(tensors[input.operand].second);
    return intern(nodes, std::move(node));
  }

  unsigned add(unsigned a, unsigned b) { return apply("aten.add.Tensor", {a, b}); }
  unsigned sub(unsigned a, unsigned b) { return apply("aten.sub.Tensor", {a, b}); }
  unsigned mul(unsigned a, unsigned b) { return apply("aten.mul.Tensor", {a, b}); }
  unsigned div(unsigned a, unsigned b) { return apply("aten.div.Tensor", {a, b}); }
  unsigned exp(unsigned x) { return apply("aten.exp.default", {x}); }

  unsigned reduce(Node::Kind kind, unsigned x) {
    return intern(nodes, {.kind = kind, .type = f32, .inputs = {x}});
  }
  unsigned sum(unsigned x) { return reduce(Node::Kind::Sum, x); }
  unsigned max(unsigned x) { return reduce(Node::Kind::Max, x); }
  unsigned mean(unsigned x) {
    const unsigned total = sum(x);
    return div(total, constant(static_cast<double>(length)));
  }

  unsigned softmax(unsigned x) {
    const unsigned powers = exp(sub(x, max(x)));
    const unsigned total = sum(powers);
    return mul(powers, div(constant(1), total));
  }

  /// A row that is masked throughout gives zeros.
  unsigned safeSoftmax(unsigned x) {
    const unsigned isMasked = applyCall(
        "aten.eq.Tensor", IntegerType::get(call.getContext(), 1),
        {{"self", max(x)}, {"other", constant(-std::numeric_limits<double>::infinity())}});
    return applyCall("aten.where.self", f32,
                     {{"condition", isMasked}, {"self", constant(0)}, {"other", softmax(x)}});
  }

  /// What a norm multiplies the row by.
  unsigned scaleOf(unsigned x) {
    const unsigned meanSquare = mean(mul(x, x));
    const double epsilon = cast<FloatAttr>(call.getArgument("eps")).getValueAsDouble();
    return apply("aten.rsqrt.default", {add(meanSquare, constant(epsilon))});
  }

  unsigned layerNorm(unsigned x, unsigned result) {
    const unsigned center = mean(x);
    if (result == 1)
      return center;
    const unsigned centered = sub(x, center), scale = scaleOf(centered);
    if (result == 2)
      return scale;
    unsigned y = mul(centered, scale);
    if (std::optional<unsigned> weight = argument("weight"))
      y = mul(y, *weight);
    std::optional<unsigned> bias = argument("bias");
    return bias ? add(y, *bias) : y;
  }

  unsigned layerNormBackward(unsigned gradient) {
    if (std::optional<unsigned> weight = argument("weight"))
      gradient = mul(gradient, *weight);
    const unsigned x = argument("input").value_or(0), center = argument("mean").value_or(0);
    const unsigned scale = argument("rstd").value_or(0), normalized = mul(sub(x, center), scale);
    const unsigned alongInput = mul(normalized, mean(mul(gradient, normalized)));
    return mul(sub(sub(gradient, mean(gradient)), alongInput), scale);
  }

  AtenOp call;
  ArrayRef<unsigned> operands;
  int64_t length;
  std::vector<Node> &nodes;
  Type f32;
};

} // namespace

unsigned appendRowCall(OpResult result, RowCall kind, ArrayRef<unsigned> operands, int64_t length,
                       std::vector<Node> &nodes) {
  RowWriter writer(cast<AtenOp>(result.getOwner()), operands, length, nodes);
  return writer.convert(writer.write(kind, result.getResultNumber()), elementOf(result));
}

} // namespace hp::fusion
