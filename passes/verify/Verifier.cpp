#include "passes/verify/Verifier.h"

#include "passes/verify/Buffers.h"
#include "passes/verify/Communication.h"

#include <deque>

namespace hp {

static void checkPlan(const plan::PlanT &plan, Simulated simulated) {
  const verify::Tables tables(plan);
  std::deque<verify::Program> programs;
  for (size_t stage = 0; stage < plan.stages.size(); ++stage)
    programs.emplace_back(tables, stage);

  std::vector<verify::Rank> ranks;
  if (simulated == Simulated::AllRanks) {
    for (int64_t rank = 0; rank < tables.mesh.worldSize(); ++rank)
      ranks.push_back(
          {rank, &programs[coordinateOn(verify::kPipelineAxis, tables.mesh.coordinatesOf(rank))]});
  } else {
    for (int64_t stage = 0; stage < std::ssize(programs); ++stage)
      ranks.push_back({tables.counterpartOf(0, stage), &programs[stage]});
  }

  verify::checkCommunication(ranks);
  for (const verify::Rank &rank : ranks)
    verify::checkBuffers(rank);
}

std::optional<std::string> findFault(const plan::PlanT &plan, Simulated ranks) {
  try {
    checkPlan(plan, ranks);
  } catch (const verify::Fault &fault) {
    return fault.what();
  } catch (const std::invalid_argument &flaw) {
    return std::string("the plan is malformed: ") + flaw.what();
  }
  return std::nullopt;
}

} // namespace hp
