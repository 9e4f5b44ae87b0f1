// Matches a call with its row of the table, and promotes its arguments as ATen does.

#include "passes/fusion/formulas/Formulas.h"

#include "passes/fusion/formulas/Random.h"
#include "passes/fusion/formulas/Table.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace hp::formulas;

namespace hp {
namespace {

constexpr StringLiteral kDropoutTarget = "hyperplan.dropout.default";

/// One of a row's parameters. Table.h explains the marks.
struct RowParameter {
  explicit RowParameter(StringRef text) {
    if (StringRef("?-*+!@").contains(text.front())) {
      mark = text.front();
      text = text.drop_front();
    }
    std::tie(name, fallback) = text.split('=');
  }

  /// Null for `none`.
  Attribute in(AtenOp call) const {
    Attribute value = call.getArgument(name);
    if (int64_t number = 0; !value && llvm::to_integer(fallback, number))
      return Builder(call).getI64IntegerAttr(number);
    return isa_and_present<TypeAttr>(value) ? Attribute() : value;
  }

  char mark = ' ';
  StringRef name, fallback;
};

SmallVector<RowParameter> parametersOf(const Row &row) {
  return SmallVector<RowParameter>(llvm::split(row.parameters, ' '));
}

/// Bools are promoted to integers, and those to floats.
int categoryOf(Type type) { return isa<FloatType>(type) ? 2 : type.isInteger(1) ? 0 : 1; }

/// ATen's `result_type`: tensors with dimensions decide, unless a tensor without any, or then a
/// number, is of a higher category.
Type commonType(AtenOp call, ArrayRef<RowParameter> parameters) {
  Builder builder(call);
  std::array<Type, 3> widest;
  for (const RowParameter &parameter : parameters) {
    const Attribute value = parameter.in(call);
    Type type = isa_and_present<FloatAttr>(value)  ? Type(builder.getF32Type())
                : isa_and_present<BoolAttr>(value) ? builder.getI1Type()
                                                   : builder.getI64Type();
    size_t tier = 2;
    if (auto operand = dyn_cast_if_present<OperandAttr>(value)) {
      const RankedTensorType tensor = tensorTypeOf(call->getOperand(operand.getIndex()));
      type = tensor.getElementType();
      tier = tensor.getRank() == 0;
    }
    if (!registerTypeOf(type))
      return {};
    auto order = [](Type t) { return std::pair(categoryOf(t), t.getIntOrFloatBitWidth()); };
    if (!widest[tier] || order(type) > order(widest[tier]))
      widest[tier] = type;
  }
  Type common;
  for (Type type : widest)
    if (type && (!common || categoryOf(type) > categoryOf(common)))
      common = type;
  return common;
}

/// Null if the row does not take it.
Type promotedType(AtenOp call, const Row &row) {
  const Type result = elementOf(call->getResult(0));
  const int category = categoryOf(result);
  switch (row.domain) {
  case Domain::Choice:
    return result;
  case Domain::Real:
    return category == 2 ? result : Type();
  case Domain::Number:
    return category > 0 ? result : Type();
  case Domain::Bits:
    return category < 2 ? result : Type();
  case Domain::Comparison:
    return category == 0 ? commonType(call, parametersOf(row)) : Type();
  case Domain::Logic:
    return category == 0 ? result : Type();
  }
  llvm_unreachable("a domain that has no case");
}

bool targetsCuda(Operation *op) {
  for (; op; op = op->getParentOp())
    if (auto target = op->getAttrOfType<StringAttr>(attr::kTarget))
      return target == "cuda";
  return false;
}

/// The number as a constant of the promoted type's register. Null if it cannot be that.
Attribute promotedNumber(Attribute value, char mark, Type promoted, bool isCuda) {
  auto integer = dyn_cast<IntegerAttr>(value);
  auto real = dyn_cast<FloatAttr>(value);
  if (!integer && !real)
    return {};
  int64_t whole = 0;
  if (integer)
    whole = isa<BoolAttr>(value) ? !integer.getValue().isZero() : integer.getInt();
  Builder builder(value.getContext());
  if (mark == '@')
    return builder.getF64FloatAttr(real ? real.getValueAsDouble() : double(whole));
  if (promoted.isInteger(1))
    return builder.getBoolAttr(real ? !real.getValue().isZero() : whole != 0);
  if (promoted.isInteger()) {
    const bool fits = integer && llvm::isIntN(promoted.getIntOrFloatBitWidth(), whole);
    return fits ? builder.getIntegerAttr(promoted, whole) : Attribute();
  }
  APFloat number(real ? float(real.getValueAsDouble()) : float(whole));
  if (promoted.isBF16() && mark != '*' && !(mark == '+' && isCuda)) {
    bool isRounded = false;
    number.convert(APFloat::BFloat(), APFloat::rmNearestTiesToEven, &isRounded);
    if (isRounded && mark == '!')
      return {};
  }
  return builder.getF32FloatAttr(number.convertToFloat());
}

/// Whether a tensor of this type reaches the formula as it reaches ATen's kernel on every target.
bool isPromotable(Type element, const RowParameter &parameter, const Row &row, Type promoted) {
  if (!registerTypeOf(element))
    return false;
  if (parameter.mark == '?')
    return element.isInteger(1);
  // The processor decides what a NaN or a huge float is as an integer.
  if (categoryOf(element) == 2 && categoryOf(promoted) == 1)
    return false;
  // Some kernels round a wider tensor of one element to bfloat16 first, and some do not.
  return !promoted.isBF16() || element.isBF16() || element.isInteger(1) ||
         row.domain == Domain::Choice;
}

/// Makes an operand the formula's next input, and gives the attribute that stands for it.
Attribute addInput(FormulaCall &found, AtenOp call, FormulaInput input) {
  found.inputs.push_back(input);
  found.formula.inputs.push_back(elementOf(call->getOperand(input.operand)));
  return OperandAttr::get(call.getContext(), found.inputs.size() - 1);
}

/// The inputs are the values, the seed, the step, and a position for each dimension.
std::optional<FormulaCall> dropoutFormula(AtenOp call, FormulaCall found) {
  auto self = dyn_cast_if_present<OperandAttr>(call.getArgument("self"));
  auto seed = dyn_cast_if_present<OperandAttr>(call.getArgument("seed"));
  auto positions = dyn_cast_if_present<ArrayAttr>(call.getArgument("positions"));
  auto p = dyn_cast_if_present<FloatAttr>(call.getArgument("p"));
  const auto shape = call.getIntegers("global_shape");
  const auto stream = call.getInteger("stream");
  const RankedTensorType type = tensorTypeOf(call->getResult(0));
  if (!self || !seed || !positions || !p || !shape || !stream ||
      !(p.getValueAsDouble() >= 0 && p.getValueAsDouble() <= 1) ||
      positions.size() != shape->size() || int64_t(shape->size()) != type.getRank() ||
      !isa<FloatType>(type.getElementType()) ||
      elementOf(call->getOperand(self.getIndex())) != type.getElementType())
    return std::nullopt;
  auto holdsIndices = [&](OperandAttr operand, int64_t size) {
    const RankedTensorType indices = tensorTypeOf(call->getOperand(operand.getIndex()));
    return indices.getElementType().isInteger(64) && indices.getShape() == ArrayRef(size);
  };
  if (!holdsIndices(seed, 2))
    return std::nullopt;
  addInput(found, call, {self.getIndex()});
  for (int64_t element : {0, 1})
    addInput(found, call, {seed.getIndex(), FormulaInput::Access::Element, element});
  for (auto [dimension, item] : llvm::enumerate(positions)) {
    auto operand = dyn_cast<OperandAttr>(item);
    if (!operand || !holdsIndices(operand, type.getDimSize(dimension)))
      return std::nullopt;
    addInput(found, call, {operand.getIndex(), FormulaInput::Access::Along, int64_t(dimension)});
  }
  Builder builder(call);
  found.formula.promoted = found.formula.result;
  found.formula.arguments =
      builder.getDictionaryAttr({{"p", p},
                                 {"global_shape", builder.getDenseI64ArrayAttr(*shape)},
                                 {"stream", builder.getI64IntegerAttr(*stream)}});
  return found;
}

Term emitDropout(const Formula &formula, ValueRange inputs, const Site &site) {
  const Term self(site, inputs[0]), seed(site, inputs[1]), step(site, inputs[2]);
  const DictionaryAttr arguments = formula.arguments;
  Term index = seed.like(0);
  for (auto [size, position] : llvm::zip_equal(
           arguments.getAs<DenseI64ArrayAttr>("global_shape").asArrayRef(), inputs.drop_front(3)))
    index = index * site.constant(site.builder.getI64IntegerAttr(size)) + Term(site, position);
  const double p = arguments.getAs<FloatAttr>("p").getValueAsDouble();
  const Term random =
      randomAt(seed, step, uint32_t(arguments.getAs<IntegerAttr>("stream").getInt()), index);
  // A product rather than a choice: as in PyTorch, a dropped NaN or infinity gives NaN.
  const Term factor = where(random >= p, self.like(p < 1 ? 1 / (1 - p) : 0), self.like(0));
  return roundedTo(formula.result, self * factor);
}

Site siteOf(Value value, OpBuilder &builder, Location location) {
  auto vector = dyn_cast<VectorType>(value.getType());
  return {builder, location, vector ? vector.getNumElements() : 0};
}

} // namespace

llvm::hash_code hash_value(const Formula &formula) {
  return llvm::hash_combine(formula.name, formula.arguments, ArrayRef(formula.inputs),
                            formula.result, formula.promoted);
}

std::optional<FormulaCall> formulaOf(AtenOp call) {
  if (call->getNumResults() != 1 || !registerTypeOf(elementOf(call->getResult(0))))
    return std::nullopt;
  FormulaCall found;
  Formula &formula = found.formula;
  formula.name = call.getTarget();
  formula.result = elementOf(call->getResult(0));
  if (formula.name == kDropoutTarget)
    return dropoutFormula(call, found);
  const Row *row = rowOf(formula.name);
  if (!row)
    return std::nullopt;
  formula.promoted = promotedType(call, *row);
  if (!formula.promoted)
    return std::nullopt;

  NamedAttrList arguments;
  for (const RowParameter &parameter : parametersOf(*row)) {
    Attribute value = parameter.in(call);
    if (!value && parameter.mark == '-')
      continue;
    if (auto operand = dyn_cast_if_present<OperandAttr>(value)) {
      value = addInput(found, call, {operand.getIndex()});
      if (!isPromotable(formula.inputs.back(), parameter, *row, formula.promoted))
        return std::nullopt;
    } else if (!value || parameter.mark == '?') {
      return std::nullopt;
    } else if (parameter.mark != '@' || !isa<StringAttr>(value)) {
      value = promotedNumber(value, parameter.mark, formula.promoted, targetsCuda(call));
    }
    if (!value)
      return std::nullopt;
    arguments.append(parameter.name, value);
  }
  formula.arguments = arguments.getDictionary(call.getContext());
  if (row->applies && !row->applies(formula))
    return std::nullopt;
  return found;
}

Value emitFormula(const Formula &formula, ValueRange inputs, int64_t lanes, OpBuilder &builder,
                  Location location) {
  const Site site{builder, location, lanes};
  if (formula.name == kDropoutTarget)
    return emitDropout(formula, inputs, site).value;
  const Row &row = *rowOf(formula.name);
  Arguments arguments{formula, {}};
  for (const RowParameter &parameter : parametersOf(row)) {
    const Attribute value = formula.arguments.get(parameter.name);
    Term &term = arguments.terms.emplace_back();
    if (auto input = dyn_cast_if_present<OperandAttr>(value)) {
      term = Term(site, inputs[input.getIndex()]);
      if (parameter.mark != '?' && formula.inputs[input.getIndex()] != formula.promoted)
        term = roundedTo(formula.promoted, term.to(registerTypeOf(formula.promoted)));
    } else if (value && parameter.mark != '@') {
      term = site.constant(cast<TypedAttr>(value));
    }
  }
  const Term result = row.emit(arguments);
  return (row.domain == Domain::Choice ? result : roundedTo(formula.result, result)).value;
}

Type registerTypeOf(Type element) {
  if (!element)
    return {};
  if (element.isF32() || element.isBF16())
    return Float32Type::get(element.getContext());
  const bool isHeld = element.isSignlessInteger(1) || element.isSignlessInteger(32) ||
                      element.isSignlessInteger(64);
  return isHeld ? element : Type();
}

Type memoryTypeOf(Type element) {
  if (element.isBF16() || element.isInteger(1))
    return IntegerType::get(element.getContext(), element.isBF16() ? 16 : 8);
  return element;
}

Value emitFromMemory(Type element, Value loaded, OpBuilder &builder, Location location) {
  const Site site = siteOf(loaded, builder, location);
  const Term term(site, loaded);
  if (element.isBF16())
    return (term.to(builder.getI32Type()) << 16).reinterpreted().value;
  return term.to(element).value;
}

Value emitToMemory(Type element, Value value, OpBuilder &builder, Location location) {
  const Site site = siteOf(value, builder, location);
  const Term term(site, value);
  const Term bits = element.isBF16() ? shiftedInZeros(term.reinterpreted(), 16) : term;
  return bits.to(memoryTypeOf(element)).value;
}

Value emitRounding(Type element, Value value, OpBuilder &builder, Location location) {
  const Site site = siteOf(value, builder, location);
  return roundedTo(element, Term(site, value)).value;
}

Formula floatFormula(StringRef target, MLIRContext *context) {
  Builder builder(context);
  const Type type = builder.getF32Type();
  Formula formula{builder.getStringAttr(target).getValue(), {}, {}, type, type};
  NamedAttrList arguments;
  for (const RowParameter &parameter : parametersOf(*rowOf(target))) {
    if (int number = 0; llvm::to_integer(parameter.fallback, number)) {
      arguments.append(parameter.name, builder.getF32FloatAttr(float(number)));
    } else {
      arguments.append(parameter.name, OperandAttr::get(context, formula.inputs.size()));
      formula.inputs.push_back(type);
    }
  }
  formula.arguments = arguments.getDictionary(context);
  return formula;
}

} // namespace hp
