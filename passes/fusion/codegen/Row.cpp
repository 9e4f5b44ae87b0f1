#include "passes/fusion/codegen/Row.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <limits>

using namespace mlir;

namespace hp::fusion {

/// A formula of this many ops costs more than a store and a load.
static constexpr int64_t kCostlyOps = 20;

int64_t bytesInMemory(Type element) { return memoryTypeOf(element).getIntOrFloatBitWidth() / 8; }

static Value constantOf(const Node &node, Writer &writer) {
  Type held = registerTypeOf(node.type);
  if (held.isF32()) {
    Value number =
        writer.create<arith::ConstantOp>(writer.getF32FloatAttr(static_cast<float>(node.number)));
    return emitRounding(node.type, number, writer, writer.getLoc());
  }
  if (held.isInteger(1))
    return writer.create<arith::ConstantOp>(writer.getBoolAttr(node.number != 0));
  return writer.create<arith::ConstantOp>(
      writer.getIntegerAttr(held, static_cast<int64_t>(node.number)));
}

Row::Row(Writer &writer, const Nest &nest, const RowMemory &memory, Value number)
    : writer(writer), nest(nest), memory(memory), starts(nest.nodes.size()),
      scalars(nest.nodes.size()) {
  Writer::Values coordinates(nest.sizes.size() - 1);
  for (size_t dimension = coordinates.size(); dimension-- > 0;) {
    coordinates[dimension] = dimension ? writer.modulo(number, nest.sizes[dimension]) : number;
    number = writer.over(number, nest.sizes[dimension]);
  }
  for (auto [id, node] : llvm::enumerate(nest.nodes)) {
    bool differs = stepOf(node, nest) != 0;
    unsigned depth = 0;
    for (unsigned input : node.inputs) {
      differs |= node.kind == Node::Kind::Apply && varies[input];
      depth = std::max(depth, depths[input]);
    }
    varies.push_back(differs);
    depths.push_back(depth + isReduction(node));
    if (!isAccess(node))
      continue;
    starts[id] = writer.index(node.offset);
    for (auto [coordinate, size, stride] : llvm::zip(coordinates, nest.sizes, node.strides))
      if (size > 1 && stride != 0)
        starts[id] = writer.plus(writer.times(coordinate, stride), starts[id]);
  }
  computeScalars();
}

/// Computes the scalars that the sweeps so far allow, and finds the next sweep's reductions.
void Row::computeScalars() {
  reductions.clear();
  Columns any{writer.index(0), 1, 1};
  Computed computed;
  for (auto [id, node] : llvm::enumerate(nest.nodes)) {
    if (isReduction(node) && depths[id] == sweep + 1)
      reductions.push_back(id);
    else if (!varies[id] && depths[id] == sweep && node.kind != Node::Kind::Store)
      scalars[id] = compute(id, any, computed);
  }
}

Value Row::positionOf(unsigned id, Value column) {
  return writer.plus(starts[id], writer.times(column, stepOf(nest.nodes[id], nest)));
}

Value Row::compute(unsigned id, const Columns &columns, Computed &computed) {
  if (Value known = computed.lookup(id))
    return known;
  const Node &node = nest.nodes[id];
  Value value;
  if (scalars[id]) {
    value = writer.broadcast(scalars[id], columns.lanes);
  } else if (Value room = kept.lookup(id)) {
    Type number = writer.getF32Type();
    value = writer.load(Writer::withLanes(number, columns.lanes),
                        writer.address(room, number, columns.first), sizeof(float));
  } else if (node.kind == Node::Kind::Load) {
    value = load(id, columns);
  } else if (node.kind == Node::Kind::Constant) {
    value = constantOf(node, writer);
  } else {
    value = apply(id, columns, computed);
  }
  return computed[id] = value;
}

Value Row::apply(unsigned id, const Columns &columns, Computed &computed) {
  const Node &node = nest.nodes[id];
  Writer::Values inputs;
  for (unsigned input : node.inputs)
    inputs.push_back(compute(input, columns, computed));
  Block *block = writer.getBlock();
  size_t opsBefore = block->getOperations().size();
  Value value = emitFormula(*node.formula, inputs, columns.lanes == 1 ? 0 : columns.lanes, writer,
                            writer.getLoc());
  // All code of a sweep must keep the same values, so its first decides. If no later sweep reads
  // one, LLVM removes its stores.
  if (memory.allocateRow && isSweepsFirstCode && varies[id] && hasReductionsLeft() &&
      registerTypeOf(node.type).isF32() && block->getOperations().size() >= opsBefore + kCostlyOps)
    keeping[id] = memory.allocateRow();
  if (Value room = keeping.lookup(id))
    writer.store(value, writer.address(room, writer.getF32Type(), columns.first), sizeof(float));
  return value;
}

Value Row::load(unsigned id, const Columns &columns) {
  const Node &node = nest.nodes[id];
  Type element = memory.elements[node.operand], stored = memoryTypeOf(element);
  int64_t bytes = bytesInMemory(element), step = stepOf(node, nest);
  Value first =
      writer.address(memory.pointers[node.operand], stored, positionOf(id, columns.first));
  Value loaded;
  if (step == 1) {
    loaded = writer.load(Writer::withLanes(stored, columns.count), first,
                         memory.alignmentOf ? memory.alignmentOf(node) : bytes);
    loaded = writer.resize(loaded, columns.lanes);
  } else {
    loaded = writer.broadcast(writer.load(stored, first, bytes), columns.lanes);
    for (int64_t lane = 1; lane < columns.count; ++lane) {
      Value address = writer.address(first, stored, writer.index(lane * step));
      loaded = writer.create<vector::InsertOp>(writer.load(stored, address, bytes), loaded, lane);
    }
  }
  return emitFromMemory(element, loaded, writer, writer.getLoc());
}

void Row::store(unsigned id, const Columns &columns, Value value) {
  const Node &node = nest.nodes[id];
  Type element = memory.elements[node.operand], stored = memoryTypeOf(element);
  int64_t bytes = bytesInMemory(element), step = stepOf(node, nest);
  Value first =
      writer.address(memory.pointers[node.operand], stored, positionOf(id, columns.first));
  value = emitToMemory(element, value, writer, writer.getLoc());
  if (step == 1) {
    writer.store(writer.resize(value, columns.count), first,
                 memory.alignmentOf ? memory.alignmentOf(node) : bytes);
    return;
  }
  for (int64_t lane = 0; lane < columns.count; ++lane)
    writer.store(writer.lane(value, lane), writer.address(first, stored, writer.index(lane * step)),
                 bytes);
}

Value Row::neutralOf(unsigned id, int64_t lanes) {
  float neutral =
      nest.nodes[id].kind == Node::Kind::Sum ? 0 : -std::numeric_limits<float>::infinity();
  return writer.broadcast(writer.create<arith::ConstantOp>(writer.getF32FloatAttr(neutral)), lanes);
}

Value Row::combine(unsigned id, Value left, Value right) {
  if (nest.nodes[id].kind == Node::Kind::Sum)
    return writer.create<arith::AddFOp>(left, right);
  // A NaN on either side wins. This is cheaper than maximumf, which also orders the two zeros.
  Value larger = writer.create<arith::SelectOp>(
      writer.create<arith::CmpFOp>(arith::CmpFPredicate::OGT, right, left), right, left);
  return writer.create<arith::SelectOp>(
      writer.create<arith::CmpFOp>(arith::CmpFPredicate::UNO, right, right), right, larger);
}

Writer::Values Row::startSweep(int64_t lanes) {
  Writer::Values partials;
  for (unsigned id : reductions)
    partials.push_back(neutralOf(id, lanes));
  return partials;
}

Writer::Values Row::accumulate(const Columns &columns, ValueRange partials) {
  Computed computed;
  Writer::Values next;
  for (auto [id, partial] : llvm::zip_equal(reductions, partials)) {
    Value term = compute(nest.nodes[id].inputs[0], columns, computed);
    int64_t lanes = lanesOf(partial);
    if (columns.count < lanes) {
      SmallVector<int64_t> picks;
      for (int64_t lane = 0; lane < lanes; ++lane)
        picks.push_back(lane < columns.count ? lane : lanes);
      term =
          writer.create<vector::ShuffleOp>(writer.resize(term, lanes), neutralOf(id, lanes), picks);
    }
    next.push_back(combine(id, partial, term));
  }
  isSweepsFirstCode = false;
  return next;
}

void Row::finishSweep(ValueRange partials, function_ref<Value(Value, Combine)> share) {
  for (size_t position = 0; position < reductions.size(); ++position) {
    unsigned id = reductions[position];
    Value total = partials[position];
    for (int64_t half = lanesOf(total) / 2; half > 0; half /= 2) {
      Value upper = half == 1 ? writer.lane(total, 1)
                              : writer.create<vector::ShuffleOp>(
                                    total, total, llvm::to_vector(llvm::seq(half, 2 * half)));
      total = combine(id, writer.resize(total, half), upper);
    }
    if (share)
      total = share(total, [&](Value left, Value right) { return combine(id, left, right); });
    scalars[id] = total;
  }
  kept.insert(keeping.begin(), keeping.end());
  keeping.clear();
  isSweepsFirstCode = true;
  ++sweep;
  computeScalars();
}

void Row::storeColumns(const Columns &columns) {
  // A result may lie over an operand, so all loads come first.
  Computed computed;
  SmallVector<std::pair<unsigned, Value>> results;
  for (auto [id, node] : llvm::enumerate(nest.nodes))
    if (node.kind == Node::Kind::Store && varies[id])
      results.emplace_back(id, compute(node.inputs[0], columns, computed));
  for (auto [id, value] : results)
    store(id, columns, value);
}

void Row::storeScalars() {
  Columns any{writer.index(0), 1, 1};
  Computed computed;
  for (auto [id, node] : llvm::enumerate(nest.nodes))
    if (node.kind == Node::Kind::Store && !varies[id])
      store(id, any, compute(node.inputs[0], any, computed));
}

} // namespace hp::fusion
