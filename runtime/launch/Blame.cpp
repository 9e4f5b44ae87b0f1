#include "runtime/launch/Blame.h"

#include "runtime/comm/Rendezvous.h"

#include <algorithm>
#include <format>
#include <map>

namespace hp {

std::chrono::milliseconds longestWait(const Attendance &ranks) {
  std::chrono::milliseconds longest{};
  for (const RankStatus &status : ranks)
    if (status.wait)
      longest = std::max(longest, status.wait->lasted);
  return longest;
}

std::string describeWaits(const Attendance &ranks) {
  constexpr size_t kMostLines = 4;
  struct Line {
    std::string operation;
    std::vector<int64_t> ranks;
    std::chrono::milliseconds longest{};
  };
  std::vector<Line> lines;
  std::map<std::string, size_t> places;
  for (const RankStatus &status : ranks) {
    if (!status.wait)
      continue;
    auto [place, isNew] = places.try_emplace(status.wait->operation, lines.size());
    if (isNew)
      lines.push_back({.operation = status.wait->operation});
    Line &line = lines[place->second];
    line.ranks.push_back(status.rank);
    line.longest = std::max(line.longest, status.wait->lasted);
  }
  std::ranges::stable_sort(lines, std::greater(), &Line::longest);

  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostLines); ++i)
    text += std::format("\n  {} {} waiting in {}", listRanks(lines[i].ranks),
                        lines[i].ranks.size() == 1 ? "was" : "were", lines[i].operation);
  if (lines.size() > kMostLines)
    text += std::format("\n  and others in {} more", lines.size() - kMostLines);
  return text;
}

std::optional<std::string> blame(const Attendance &ranks, std::string_view silence,
                                 std::chrono::milliseconds timeout) {
  std::vector<int64_t> silent, busy;
  for (const RankStatus &status : ranks)
    if (!status.wait)
      (status.isSilent ? silent : busy).push_back(status.rank);
  const bool hasRunOut = longestWait(ranks) >= timeout;
  const bool isStuck = silent.empty();
  if (isStuck && (busy.empty() || !hasRunOut))
    return std::nullopt;

  const std::vector<int64_t> &culprits = isStuck ? busy : silent;
  std::string text =
      std::format("{} {} {}", listRanks(culprits), culprits.size() == 1 ? "has" : "have",
                  isStuck ? "got stuck" : silence);
  if (hasRunOut)
    text += ", so the others' wait did not end within " + describeTimeout(timeout);
  if (isStuck)
    text += "; if it is merely slow, raise --timeout";
  return text + describeWaits(ranks);
}

std::string describeIgnoredTermination(std::chrono::milliseconds timeout) {
  return std::format("the job did not end within {} of SIGTERM; if a step and a save take longer, "
                     "raise --timeout",
                     describeTimeout(timeout));
}

} // namespace hp
