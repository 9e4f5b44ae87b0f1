#include "passes/sharding/rules/Table.h"

#include <algorithm>

namespace hp::rules {
namespace {

struct Entry {
  const Row *row = nullptr;
  bool isPointwise = false;
};
using Index = std::map<std::string, Entry, std::less<>>;

std::string fullName(std::string_view target) {
  std::string name = target.starts_with("hyperplan.") ? "" : "aten.";
  name += target;
  return std::ranges::count(name, '.') == 1 ? name + ".default" : name;
}

const Index &table() {
  static const Index kIndex = [] {
    Index index;
    for (auto family : {pointwiseRules, shapeRules, reductionRules, indexingRules, layerRules})
      for (const Row &row : family())
        for (std::string_view target : fieldsOf(row.targets, ' '))
          index[fullName(target)] = {&row, family == pointwiseRules};
    return index;
  }();
  return kIndex;
}

} // namespace

std::optional<Rule> findRule(const Call &call) {
  auto found = table().find(call.target);
  if (found == table().end())
    return std::nullopt;
  const Row &row = *found->second.row;
  try {
    RuleBuilder builder(call);
    if (const auto *pattern = std::get_if<std::string_view>(&row.factors))
      builder.pattern(*pattern);
    else
      std::get<Describe>(row.factors)(builder);
    builder.linearIn(row.linearIn);
    return std::move(builder).finish();
  } catch (const Mismatch &) {
    return std::nullopt;
  }
}

std::vector<std::string> targetsWithRules() {
  std::vector<std::string> targets;
  for (const auto &[target, entry] : table())
    targets.push_back(target);
  return targets;
}

bool isPointwise(std::string_view target) {
  auto found = table().find(target);
  return found != table().end() && found->second.isPointwise;
}

} // namespace hp::rules
