#include "passes/fusion/NestBuilder.h"

#include "passes/fusion/Rows.h"

using namespace mlir;

namespace hp::fusion {

/// Bounds the search where values are needed at ever more positions.
static constexpr size_t kMostComputed = 256;

unsigned intern(std::vector<Node> &nodes, Node node) {
  const size_t position = llvm::find(nodes, node) - nodes.begin();
  if (position == nodes.size())
    nodes.push_back(std::move(node));
  return position;
}

unsigned NestBuilder::stop(Obstacle reason) {
  if (!obstacle)
    obstacle = reason;
  return 0;
}

int64_t NestBuilder::largest(const Affine &affine) const {
  int64_t most = affine.offset;
  for (auto [size, stride] : llvm::zip_equal(sizes, affine.strides))
    most += (size - 1) * stride;
  return most;
}

/// Each dimension of the nest must move along one of the tensor, and never carry into the next.
NestBuilder::Index NestBuilder::indexOf(const Affine &position, const Layout &layout) {
  Index index;
  for (auto [size, stride] : llvm::zip_equal(layout.shape, layout.strides)) {
    Affine &entry = index.emplace_back(fixed(position.offset / stride % size));
    const int64_t span = size * stride;
    for (auto [dim, step] : llvm::enumerate(position.strides)) {
      if (sizes[dim] == 1 || step < stride || step >= span)
        continue;
      if (step * (sizes[dim] - 1) >= span && span % step == 0 && sizes[dim] % (span / step) == 0)
        stop({Obstacle::Remedy::Factor, dim, span / step});
      else if (step % stride != 0)
        stop();
      entry.strides[dim] = step / stride;
    }
  }
  for (auto [entry, size] : llvm::zip_equal(index, layout.shape))
    if (largest(entry) >= size)
      stop();
  if (largest(position) >= ShapedType::getNumElements(layout.shape))
    stop();
  return index;
}

unsigned NestBuilder::read(Value value, ArrayRef<Affine> index) {
  const Layout &layout = layouts[value];
  if (obstacle || layout.shape.size() > index.size())
    return stop();
  Affine position = fixed(0);
  for (auto [entry, size, stride] :
       llvm::zip_equal(index.take_back(layout.shape.size()), layout.shape, layout.strides)) {
    if (size == 1)
      continue;
    if (largest(entry) >= size)
      return stop();
    position.offset += entry.offset * stride;
    for (auto [sum, step] : llvm::zip_equal(position.strides, entry.strides))
      sum += step * stride;
  }
  for (; !llvm::is_contained(group.operands, value); value = value.getDefiningOp()->getOperand(0)) {
    if (!isView(value.getDefiningOp()))
      return compute(value, position);
    std::optional<int64_t> start = startOf(cast<OpResult>(value), layouts);
    if (!start || !isUniform(value))
      return stop();
    position.offset += *start;
  }
  const unsigned operand = llvm::find(group.operands, value) - group.operands.begin();
  return intern(nodes, {.kind = Node::Kind::Load,
                        .type = elementOf(value),
                        .operand = operand,
                        .offset = position.offset,
                        .strides = std::move(position.strides)});
}

unsigned NestBuilder::compute(Value result, const Affine &position) {
  for (const Computed &known : computed)
    if (known.value == result && known.position == position)
      return known.node;
  const Index index = indexOf(position, layouts[result]);
  if (obstacle || computed.size() >= kMostComputed)
    return stop();
  Operation *op = result.getDefiningOp();
  unsigned node = 0;
  if (isa<CopyOp>(op))
    node = read(op->getOperand(0), index);
  else if (std::optional<FormulaCall> formula = formulaOf(cast<AtenOp>(op)))
    node = computeFormula(cast<AtenOp>(op), *formula, index);
  else if (std::optional<Concatenation> joined = concatenationOf(op, layouts))
    node = computePart(*joined, elementOf(result), index);
  else if (std::optional<RowCall> kind = rowCallOf(op, layouts))
    node = computeRow(cast<OpResult>(result), *kind, index);
  else
    stop();
  computed.push_back({result, position, node});
  return node;
}

unsigned NestBuilder::computeFormula(AtenOp call, const FormulaCall &formula, const Index &index) {
  Node node{.kind = Node::Kind::Apply, .type = formula.formula.result, .formula = formula.formula};
  for (const FormulaInput &input : formula.inputs) {
    Value operand = call.getOperand(input.operand);
    if (input.access == FormulaInput::Access::Broadcast)
      node.inputs.push_back(read(operand, index));
    else if (input.access == FormulaInput::Access::Along)
      node.inputs.push_back(read(operand, index[input.index]));
    else
      node.inputs.push_back(read(operand, fixed(input.index)));
  }
  return intern(nodes, std::move(node));
}

unsigned NestBuilder::computePart(const Concatenation &joined, Type type, Index index) {
  Affine &along = index[joined.dim];
  for (const auto &[value, length] : joined.parts) {
    if (along.offset >= length) {
      along.offset -= length;
      continue;
    }
    if (largest(along) < length)
      return value ? read(value, index)
                   : intern(nodes, {.kind = Node::Kind::Constant, .type = type});
    const size_t dim = llvm::max_element(along.strides) - along.strides.begin();
    const int64_t within = (length - along.offset) / along.strides[dim];
    return stop({Obstacle::Remedy::Cut, dim, std::clamp<int64_t>(within, 1, sizes[dim] - 1)});
  }
  return stop();
}

unsigned NestBuilder::computeRow(OpResult result, RowCall kind, Index index) {
  auto call = cast<AtenOp>(result.getOwner());
  const Shape &shape = layouts[call.getOperand(0)].shape;
  Affine column = fixed(0);
  column.strides.back() = 1;
  const bool isWholeRow = layouts[result].shape == shape;
  if (!hasRows || sizes.back() != shape.back() || index.size() + 1 < shape.size() ||
      (isWholeRow && index.back() != column))
    return stop();
  index.truncate(shape.size() - 1);
  if (llvm::any_of(index, [](const Affine &entry) { return entry.strides.back() != 0; }))
    return stop();
  index.push_back(column);
  SmallVector<unsigned> operands;
  for (Value operand : call.getOperands())
    operands.push_back(read(operand, index));
  return obstacle ? 0 : appendRowCall(result, kind, operands, shape.back(), nodes);
}

} // namespace hp::fusion
