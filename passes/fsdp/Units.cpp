#include "passes/fsdp/Units.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

namespace hp {

using Names = std::set<std::string_view>;

/// The modules around a parameter whose names end in a number, outermost first.
static std::vector<std::string_view> numberedModules(std::string_view name) {
  std::vector<std::string_view> modules;
  for (size_t dot = 1; dot < name.size(); ++dot)
    if (name[dot] == '.' && name[dot - 1] >= '0' && name[dot - 1] <= '9')
      modules.push_back(name.substr(0, dot));
  return modules;
}

static bool areAlike(const Names &a, const Names &b) {
  auto shared = std::ranges::count_if(a, [&](std::string_view name) { return b.contains(name); });
  return 2 * static_cast<size_t>(shared) >= std::max(a.size(), b.size());
}

static Names findBlocks(const std::vector<UnitMember> &parameters) {
  // "layers." -> "layers.2" -> {".mlp.up.weight", ...}
  std::map<std::string_view, std::map<std::string_view, Names>> families;
  for (const UnitMember &parameter : parameters) {
    for (std::string_view module : numberedModules(parameter.name)) {
      std::string_view family = module.substr(0, module.find_last_not_of("0123456789") + 1);
      families[family][module].insert(std::string_view(parameter.name).substr(module.size()));
    }
  }
  Names blocks;
  for (const auto &[family, siblings] : families)
    for (const auto &module : siblings)
      if (std::ranges::any_of(siblings, [&](const auto &other) {
            return &other != &module && areAlike(module.second, other.second);
          }))
        blocks.insert(module.first);
  return blocks;
}

std::vector<std::string> findUnits(const std::vector<UnitMember> &parameters, int64_t looseBytes) {
  Names blocks = findBlocks(parameters), entered;
  std::vector<std::string> units;
  std::string stretch;
  int64_t stretchBytes = 0;
  for (const UnitMember &parameter : parameters) {
    std::vector<std::string_view> modules = numberedModules(parameter.name);
    auto block =
        std::ranges::find_if(modules, [&](auto module) { return blocks.contains(module); });
    if (block != modules.end()) {
      if (entered.insert(*block).second)
        stretch.clear();
      units.emplace_back(*block);
      continue;
    }
    if (stretch.empty() || stretchBytes + parameter.bytes > looseBytes) {
      stretch = parameter.name;
      stretchBytes = 0;
    }
    stretchBytes += parameter.bytes;
    units.push_back(stretch);
  }
  return units;
}

} // namespace hp
