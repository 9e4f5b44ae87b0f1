#include "ir/dialect/InputFacts.h"

using namespace mlir;

namespace hp {

std::optional<InputFacts> InputFacts::decode(Attribute entry) {
  auto fields = dyn_cast_if_present<DictionaryAttr>(entry);
  if (!fields || fields.size() != 2)
    return std::nullopt;
  auto role = fields.getAs<StringAttr>("role");
  auto rows = fields.getAs<ArrayAttr>("vocabularies");
  if (!role || !rows)
    return std::nullopt;
  InputFacts facts{role.getValue()};
  for (Attribute row : rows) {
    auto numbers = dyn_cast<DenseI64ArrayAttr>(row);
    if (!numbers || numbers.size() != 4)
      return std::nullopt;
    facts.vocabularies.push_back(numbers.asArrayRef());
  }
  return facts;
}

InputFacts InputFacts::of(ModuleOp module, StringRef input) {
  auto entries = module->getAttrOfType<DictionaryAttr>(attr::kInputs);
  return decode(entries ? entries.get(input) : Attribute()).value_or(InputFacts());
}

bool isEvaluation(ModuleOp module) {
  auto entries = module->getAttrOfType<DictionaryAttr>(attr::kInputs);
  return entries && llvm::any_of(entries, [&](NamedAttribute entry) {
           return InputFacts::of(module, entry.getName()).role == "BatchShare";
         });
}

} // namespace hp
