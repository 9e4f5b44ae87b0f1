#include "runtime/train/Progress.h"

#include "runtime/Text.h"

#include <nlohmann/json.hpp>

#include <format>
#include <iostream>

namespace hp {

Progress::Progress(int64_t steps, int64_t batchItems, std::string itemName,
                   const std::filesystem::path &metrics)
    : steps(steps), batchItems(batchItems), itemName(std::move(itemName)) {
  if (!metrics.empty())
    metricsFile.emplace(metrics);
}

void Progress::record(const StepRecord &record) {
  if (metricsFile)
    metricsFile->writeLine(nlohmann::ordered_json{
        {"step", record.step},
        {"loss", record.loss},
        {"grad_norm", record.gradientNorm},
        {"lr", record.learningRate},
        {"seconds", record.seconds},
        {"peak_bytes",
         record.peakBytes}}.dump());
  ++recentSteps;
  recentSeconds += record.seconds;
  if (record.step != 1 && record.step != steps && recentSeconds < 1)
    return;
  double stepSeconds = recentSeconds / static_cast<double>(recentSteps);
  std::cerr << std::format("step {:>{}}/{}  loss {:.4f}  {:.0f} {}/s  {} left\n", record.step,
                           std::to_string(steps).size(), steps, record.loss,
                           static_cast<double>(batchItems) / stepSeconds, itemName,
                           formatDuration(stepSeconds * static_cast<double>(steps - record.step)));
  recentSteps = 0;
  recentSeconds = 0;
}

} // namespace hp
