#include "tools/hp-schedule/Formats.h"

#include <nlohmann/json.hpp>

namespace hp::schedule {

std::string_view symbolOf(Work work) {
  constexpr std::array<std::string_view, 6> kSymbols = {"F", "B", "W", "TF", "R", "TB"};
  return kSymbols.at(static_cast<size_t>(work));
}

std::string_view nameOf(Sharing sharing) { return sharing == Sharing::All ? "all" : "first"; }

std::string_view nameOf(BlockBackward backward) {
  return backward == BlockBackward::Owner ? "owner" : "recompute";
}

std::string toJson(const Pipeline &pipeline) {
  using Json = nlohmann::ordered_json;
  const Timeline &timeline = pipeline.timeline;
  Json all = {{"schedule", pipeline.schedule},
              {"chunks", (pipeline.cuts.size() + 1) / timeline.ranks.size()},
              {"makespan", timeline.makespan()},
              {"bubble", timeline.bubble()}};
  if (const std::optional<Block> &block = pipeline.block)
    all["transpose"] = {{"share", nameOf(*block->sharing)},
                        {"backward", block->isTrained ? nameOf(*block->backwardBy) : "none"},
                        {"step", pipeline.seconds},
                        {"untransposed_step", pipeline.untransposedSeconds}};
  Json &ranks = all["ranks"] = Json::array();
  for (const std::vector<Job> &jobs : timeline.ranks) {
    Json &row = ranks.emplace_back(Json::array());
    for (const Job &job : jobs)
      row.push_back({{"kind", symbolOf(job.work)},
                     {"stage", job.stage},
                     {"microbatch", job.microbatch},
                     {"start", job.start},
                     {"end", job.end}});
  }
  return all.dump() + '\n';
}

} // namespace hp::schedule
