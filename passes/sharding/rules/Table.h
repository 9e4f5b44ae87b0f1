// The table of rules, by family.

#pragma once

#include "passes/sharding/rules/RuleBuilder.h"

#include <span>

namespace hp::rules {

using Describe = void (*)(RuleBuilder &);

struct Row {
  /// Separated by spaces. "mm" is short for aten.mm.default, and "add.Tensor" for aten.add.Tensor.
  std::string_view targets;
  /// A pattern, or a function where the factors depend on the arguments.
  std::variant<std::string_view, Describe> factors;
  /// As RuleBuilder::linearIn takes it.
  std::string_view linearIn = {};
};

std::span<const Row> pointwiseRules();
std::span<const Row> shapeRules();
std::span<const Row> reductionRules();
std::span<const Row> indexingRules();
std::span<const Row> layerRules();

/// Every result has the shape that the operands broadcast to.
void pointwise(RuleBuilder &b);

} // namespace hp::rules
