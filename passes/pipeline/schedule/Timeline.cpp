#include "passes/pipeline/schedule/Timeline.h"

#include <algorithm>

namespace hp::schedule {

double Timeline::makespan() const {
  double last = 0;
  for (const std::vector<Job> &jobs : ranks)
    if (!jobs.empty())
      last = std::max(last, jobs.back().end);
  return last;
}

double Timeline::bubble() const {
  double busy = 0;
  for (const std::vector<Job> &jobs : ranks)
    for (const Job &job : jobs)
      busy += job.end - job.start;
  const double all = makespan() * static_cast<double>(ranks.size());
  return all > 0 ? std::max(0.0, 1 - busy / all) : 0;
}

} // namespace hp::schedule
