#include "passes/emit/PlanTables.h"

using namespace mlir;

namespace hp {

std::optional<plan::DType> encodeElement(Type element) {
  Builder make(element.getContext());
  using enum plan::DType;
  const std::array<std::pair<Type, plan::DType>, 12> known = {{
      {make.getF32Type(), Float32},
      {make.getF64Type(), Float64},
      {make.getF16Type(), Float16},
      {make.getBF16Type(), BFloat16},
      {make.getI64Type(), Int64},
      {make.getI32Type(), Int32},
      {make.getI16Type(), Int16},
      {make.getI8Type(), Int8},
      {make.getIntegerType(8, /*isSigned=*/false), UInt8},
      {make.getI1Type(), Bool},
      {ComplexType::get(make.getF32Type()), Complex64},
      {ComplexType::get(make.getF64Type()), Complex128},
  }};
  for (auto [type, dtype] : known)
    if (type == element)
      return dtype;
  return std::nullopt;
}

std::vector<uint8_t> encodeData(DenseElementsAttr elements) {
  std::vector<uint8_t> data;
  if (elements.getElementType().isInteger(1))
    llvm::append_range(data, elements.getValues<bool>());
  else
    for (int64_t copies = elements.isSplat() ? elements.size() : 1; copies > 0; --copies)
      llvm::append_range(data, elements.getRawData());
  return data;
}

/// Null if the value names a type that a plan does not have.
static std::unique_ptr<plan::ArgumentT> encodeArgument(Attribute value,
                                                       ArrayRef<uint32_t> operands) {
  auto argument = std::make_unique<plan::ArgumentT>();
  plan::ArgumentValueUnion &slot = argument->value;
  if (auto operand = dyn_cast<OperandAttr>(value)) {
    slot.Set(plan::TensorArgumentT{.value = operands[operand.getIndex()]});
  } else if (auto flag = dyn_cast<BoolAttr>(value)) {
    slot.Set(plan::BoolArgumentT{.value = flag.getValue()});
  } else if (auto integer = dyn_cast<IntegerAttr>(value)) {
    slot.Set(plan::IntArgumentT{.value = integer.getInt()});
  } else if (auto real = dyn_cast<FloatAttr>(value)) {
    slot.Set(plan::FloatArgumentT{.value = real.getValueAsDouble()});
  } else if (auto text = dyn_cast<StringAttr>(value)) {
    slot.Set(plan::StringArgumentT{.value = text.str()});
  } else if (auto extent = dyn_cast<ExtentAttr>(value)) {
    slot.Set(plan::ExtentArgumentT());
    slot.AsExtentArgument()->dimension = plan::encode(extent.getValue());
  } else if (auto list = dyn_cast<ArrayAttr>(value)) {
    slot.Set(plan::ListArgumentT());
    for (Attribute item : list)
      if (!slot.AsListArgument()->items.emplace_back(encodeArgument(item, operands)))
        return nullptr;
  } else if (Type type = cast<TypeAttr>(value).getValue(); isa<NoneType>(type)) {
    slot.Set(plan::NoneArgumentT());
  } else if (std::optional<plan::DType> dtype = encodeElement(type)) {
    slot.Set(plan::DTypeArgumentT{.value = *dtype});
  } else {
    return nullptr;
  }
  return argument;
}

std::optional<plan::CallT> encodeCall(AtenOp call, ArrayRef<uint32_t> operands,
                                      std::vector<int32_t> results) {
  plan::CallT encoded;
  encoded.target = call.getTarget();
  encoded.results = std::move(results);
  for (auto [name, value] :
       llvm::zip(call.getArgumentNames().getAsValueRange<StringAttr>(), call.getArgumentValues())) {
    std::unique_ptr<plan::ArgumentT> argument = encodeArgument(value, operands);
    if (!argument) {
      call.emitOpError() << "has an unsupported element type in '" << name << "': " << value;
      return std::nullopt;
    }
    argument->name = name;
    encoded.arguments.push_back(std::move(argument));
  }
  return encoded;
}

} // namespace hp
