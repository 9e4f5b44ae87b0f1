#include "runtime/launch/Seat.h"

#include "runtime/Error.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <format>
#include <limits>

namespace hp {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int64_t kLargestPort = std::numeric_limits<uint16_t>::max();

std::string textOf(const Environment &environment, const std::string &name) {
  std::optional<std::string> text = environment(name);
  if (!text)
    throw Error(std::format("the environment makes this process a rank of a job, but lacks {}; set "
                            "it, or start the job with torchrun --no-python or srun",
                            name));
  return *text;
}

int64_t numberOf(const Environment &environment, const std::string &name, int64_t least,
                 int64_t most) {
  std::string text = textOf(environment, name);
  int64_t number = 0;
  auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || end != text.data() + text.size() || number < least || number > most)
    throw Error(std::format("the environment has {}={}, but it must be a number from {} to {}",
                            name, text, least, most));
  return number;
}

uint16_t masterPort(const Environment &environment) {
  return static_cast<uint16_t>(numberOf(environment, "MASTER_PORT", 1, kLargestPort));
}

Seat torchrunSeat(const Environment &environment) {
  Seat seat{.launcher = "torchrun"};
  seat.worldSize = numberOf(environment, "WORLD_SIZE", 1, kLargest);
  seat.rank = numberOf(environment, "RANK", 0, seat.worldSize - 1);
  if (seat.worldSize == 1)
    return seat;
  if (environment("LOCAL_WORLD_SIZE") || environment("LOCAL_RANK").value_or("0") != "0") {
    seat.localSize = numberOf(environment, "LOCAL_WORLD_SIZE", 1, seat.worldSize);
    seat.localRank = numberOf(environment, "LOCAL_RANK", 0, seat.localSize - 1);
  }
  seat.host = textOf(environment, "MASTER_ADDR");
  seat.port = masterPort(environment);
  seat.launcherServesStore = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  seat.job = environment("TORCHELASTIC_RUN_ID").value_or("");
  return seat;
}

/// "node[03-05,09],big1" starts with "node03".
std::string firstHost(const std::string &list) {
  std::string host;
  bool inRange = false, skipping = false;
  for (char c : list) {
    if (c == ',' && !inRange)
      break;
    if (c == '[' || c == ']') {
      inRange = c == '[';
      skipping = false;
    } else if (inRange && (c == ',' || c == '-')) {
      skipping = true;
    } else if (!skipping) {
      host += c;
    }
  }
  return host;
}

Seat slurmSeat(const Environment &environment) {
  Seat seat{.launcher = "Slurm"};
  seat.worldSize = numberOf(environment, "SLURM_NTASKS", 1, kLargest);
  seat.rank = numberOf(environment, "SLURM_PROCID", 0, seat.worldSize - 1);
  // A step may use fewer nodes than its job has.
  for (const char *name : {"SLURM_NNODES", "SLURM_STEP_NUM_NODES"})
    if (environment(name)) {
      int64_t nodes = numberOf(environment, name, 1, kLargest);
      seat.localSize = (seat.worldSize + nodes - 1) / nodes;
    }
  if (environment("SLURM_LOCALID"))
    seat.localRank = numberOf(environment, "SLURM_LOCALID", 0, seat.worldSize - 1);
  seat.localSize = std::max(seat.localSize, seat.localRank + 1);
  seat.isBound = environment("SLURM_CPU_BIND_LIST").has_value();
  seat.job =
      environment("SLURM_JOB_ID").value_or("") + "." + environment("SLURM_STEP_ID").value_or("");

  std::optional<std::string> nodes = environment("SLURM_STEP_NODELIST");
  seat.host =
      nodes && !environment("MASTER_ADDR") ? firstHost(*nodes) : textOf(environment, "MASTER_ADDR");
  if (environment("MASTER_PORT") || !environment("SLURM_JOB_ID")) {
    seat.port = masterPort(environment);
  } else {
    // All tasks agree on it, jobs that share a node do not, and it is below the ephemeral ports.
    int64_t job = numberOf(environment, "SLURM_JOB_ID", 0, std::numeric_limits<uint32_t>::max());
    seat.port = static_cast<uint16_t>(20000 + job % 10000);
  }
  return seat;
}

} // namespace

std::optional<std::string> processEnvironment(const std::string &name) {
  const char *value = std::getenv(name.c_str());
  return value && *value ? std::optional<std::string>(value) : std::nullopt;
}

std::optional<Seat> assignedSeat(const Environment &environment) {
  // First, because torchrun may itself run under Slurm.
  if (environment("RANK") && environment("WORLD_SIZE"))
    return torchrunSeat(environment);
  // A batch script and salloc's shell see the variables of task 0, although nothing has started the
  // other tasks. And a job of one task is free to start its own ranks.
  bool isBatchScript = environment("ENVIRONMENT") == "BATCH" && !environment("SLURM_STEP_ID");
  bool isAlone = environment("SLURM_NTASKS").value_or("1") == "1" ||
                 environment("SLURM_STEP_NUM_TASKS") == "1";
  if (environment("SLURM_PROCID") && !isAlone && !isBatchScript)
    return slurmSeat(environment);
  return std::nullopt;
}

} // namespace hp
