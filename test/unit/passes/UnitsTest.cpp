#include "passes/fsdp/Units.h"

#include <gmock/gmock.h>

namespace hp {
namespace {

using testing::ElementsAre;

std::vector<std::string> unitsOf(const std::vector<std::string> &names, int64_t looseBytes = 1000) {
  std::vector<UnitMember> parameters;
  parameters.reserve(names.size());
  for (const std::string &name : names)
    parameters.push_back({name, 10});
  return findUnits(parameters, looseBytes);
}

TEST(Units, BlocksAndTheStretchesBetweenThem) {
  EXPECT_THAT(
      unitsOf({"tokens.w", "places.w", "h.0.w", "h.0.b", "h.1.w", "h.1.b", "norm.w", "out"}),
      ElementsAre("tokens.w", "tokens.w", "h.0", "h.0", "h.1", "h.1", "norm.w", "norm.w"));
}

TEST(Units, TheOutermostBlockCounts) {
  EXPECT_THAT(unitsOf({"a1.e.0.w", "a1.e.1.w", "a2.e.0.w", "a2.e.1.w"}),
              ElementsAre("a1", "a1", "a2", "a2"));
}

TEST(Units, NumberedModulesThatDifferAreNoBlocks) {
  EXPECT_THAT(unitsOf({"0.w", "1.h.0.w", "1.h.1.w"}), ElementsAre("0.w", "1.h.0", "1.h.1"));
}

TEST(Units, ABlockMayHaveAnExtraParameter) {
  EXPECT_THAT(unitsOf({"h.0.w", "h.0.extra", "h.1.w"}), ElementsAre("h.0", "h.0", "h.1"));
}

TEST(Units, LooseParametersAreCapped) {
  EXPECT_THAT(unitsOf({"a", "b", "c"}, 20), ElementsAre("a", "a", "c"));
  EXPECT_THAT(unitsOf({"a", "b"}, 1), ElementsAre("a", "b"));
}

} // namespace
} // namespace hp
