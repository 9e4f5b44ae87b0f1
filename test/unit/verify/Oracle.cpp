#include "test/unit/verify/Oracle.h"

#include <algorithm>
#include <deque>
#include <set>

namespace hp::sketch {
namespace {

struct Failure {};

void require(bool holds) {
  if (!holds)
    throw Failure{};
}

/// The frame, its offset and the micro-batch; zeros for the arena.
using Tag = std::tuple<uint32_t, uint64_t, uint32_t>;

struct Byte {
  Tag tag;
  int readers = 0;
  bool isBeingWritten = false;
};

struct Region {
  uint64_t begin = 0, end = 0;
  Tag tag{};
};

struct Request {
  std::string description;
  std::vector<Region> sources, destinations;
  size_t task = 0;
  bool hasEnded = false;
};

struct Process {
  const plan::StageT *stage = nullptr;
  Coordinates at;
  std::vector<Byte> memory;
  size_t task = 0, instruction = 0;
  /// What it has started, and must see end before it goes on.
  const Request *blockedBy = nullptr;
  /// By direction (2 for a collective), value, label and micro-batch.
  std::map<std::tuple<int, uint32_t, uint32_t, uint32_t>, Request> requests;
};

class Machine {
public:
  explicit Machine(const plan::PlanT &plan)
      : mesh{plan::decode(plan.mesh)}, processes(mesh.worldSize()),
        startsBlock(plan.target == plan::Target::Cuda) {
    for (const auto &type : plan.types)
      placements.push_back(plan::decode(*type->placement));
    for (int64_t rank = 0; rank < mesh.worldSize(); ++rank) {
      Process &process = processes[rank];
      process.at = mesh.coordinatesOf(rank);
      process.stage = plan.stages[coordinateOn("pp", process.at)].get();
      process.memory.resize(process.stage->arena_bytes);
    }
  }

  void run(std::mt19937 &random) {
    std::set<size_t> stuck;
    while (stuck.size() < processes.size()) {
      if (size_t rank = random() % processes.size(); step(processes[rank]))
        stuck.clear();
      else
        stuck.insert(rank);
    }
    for (Process &process : processes) {
      require(process.task == process.stage->schedule.size() && process.requests.empty());
      read(process, regionOf(process, process.stage->loss));
    }
  }

private:
  /// For each member of a group, or for a link's sender and receiver.
  using Queues = std::vector<std::deque<Request *>>;

  const Placement &placementOf(const Process &process, uint32_t value) const {
    return placements[process.stage->values[value]->type];
  }

  Region regionOf(const Process &process, uint32_t value) const {
    const plan::InArenaT &home = *process.stage->values[value]->home.AsInArena();
    uint64_t bytes = sizeof(float) * placementOf(process, value).localElements(process.at);
    if (home.frame == 0)
      return {home.offset, home.offset + bytes};
    const plan::Task &task = process.stage->schedule[process.task];
    uint64_t base = process.stage->frames[home.frame - 1]->offsets[task.slot()];
    return {base + home.offset, base + home.offset + bytes, {home.frame, base, task.microbatch()}};
  }

  static void read(const Process &process, const Region &region) {
    for (uint64_t i = region.begin; i < region.end; ++i)
      require(!process.memory[i].isBeingWritten && process.memory[i].tag == region.tag);
  }

  static void write(Process &process, const Region &region) {
    for (uint64_t i = region.begin; i < region.end; ++i) {
      require(!process.memory[i].isBeingWritten && process.memory[i].readers == 0);
      process.memory[i].tag = region.tag;
    }
  }

  static void hold(Process &process, const Request &request, bool holds) {
    for (const Region &source : request.sources) {
      if (holds)
        read(process, source);
      for (uint64_t i = source.begin; i < source.end; ++i)
        process.memory[i].readers += holds ? 1 : -1;
    }
    for (const Region &destination : request.destinations) {
      if (holds)
        write(process, destination);
      for (uint64_t i = destination.begin; i < destination.end; ++i)
        process.memory[i].isBeingWritten = holds;
    }
  }

  static void post(Queues &queues, size_t member, Request &request) {
    queues[member].push_back(&request);
    while (std::ranges::none_of(queues, &std::deque<Request *>::empty)) {
      const std::string description = queues[0].front()->description;
      for (std::deque<Request *> &queue : queues) {
        require(queue.front()->description == description);
        queue.front()->hasEnded = true;
        queue.pop_front();
      }
    }
  }

  static Request &open(Process &process, int direction, uint32_t value, uint32_t label) {
    uint32_t microbatch = process.stage->schedule[process.task].microbatch();
    auto [entry, isNew] = process.requests.try_emplace({direction, value, label, microbatch});
    require(isNew);
    entry->second.task = process.task;
    return entry->second;
  }

  static bool close(Process &process, int direction, uint32_t value, uint32_t label) {
    uint32_t microbatch = process.stage->schedule[process.task].microbatch();
    auto entry = process.requests.find({direction, value, label, microbatch});
    require(entry != process.requests.end());
    require(direction != 2 || entry->second.task == process.task);
    if (!entry->second.hasEnded)
      return false;
    hold(process, entry->second, false);
    process.requests.erase(entry);
    return true;
  }

  void start(Process &process, const plan::TransferT &transfer) {
    const plan::Task &task = process.stage->schedule[process.task];
    Request &request = open(process, transfer.is_send, transfer.value, transfer.label);
    request.description = std::to_string(transfer.label) + " " + std::to_string(task.microbatch()) +
                          placementOf(process, transfer.value).str();
    (transfer.is_send ? request.sources : request.destinations)
        .push_back(regionOf(process, transfer.value));
    hold(process, request, true);
    Coordinates there = process.at;
    there["pp"] = transfer.peer < 0 ? task.peer() : transfer.peer;
    require(there["pp"] >= 0);
    int64_t self = mesh.rankAt(process.at), peer = mesh.rankAt(there);
    Queues &queues = transfer.is_send ? links[{self, peer}] : links[{peer, self}];
    queues.resize(2);
    post(queues, transfer.is_send, request);
    if (startsBlock && peer != self)
      process.blockedBy = &request;
  }

  void start(Process &process, const plan::RedistributeT &table) {
    Step step{plan::decode(table.kind), plan::decode(table.axes),
              placementOf(process, table.source), placementOf(process, table.result)};
    Request &request = open(process, 2, table.result, 0);
    request.description =
        std::string(nameOf(step.kind)) + Mesh{step.axes}.str() + step.from.str() + step.to.str();
    Region source = regionOf(process, table.source), result = regionOf(process, table.result);
    read(process, source);
    if (step.kind != StepKind::AllReduce || source.begin != result.begin ||
        source.tag != result.tag)
      request.sources = {source};
    request.destinations = {
        result,
        {table.scratch_offset, table.scratch_offset + sizeof(float) * step.scratchElements()}};
    hold(process, request, true);
    std::vector<int64_t> members = mesh.groupOf(mesh.rankAt(process.at), step.axes);
    std::ranges::sort(members);
    groups[members].resize(members.size());
    post(groups[members], std::ranges::find(members, mesh.rankAt(process.at)) - members.begin(),
         request);
    if (startsBlock)
      process.blockedBy = &request;
  }

  bool execute(Process &process, const plan::OperationUnion &operation) {
    if (const auto *wait = operation.AsWait())
      return close(process, 2, wait->result, 0);
    if (const auto *finish = operation.AsFinishTransfer())
      return close(process, finish->is_send, finish->value, finish->label);
    if (const auto *transfer = operation.AsTransfer()) {
      start(process, *transfer);
    } else if (const auto *collective = operation.AsRedistribute()) {
      start(process, *collective);
    } else {
      for (const auto &item : operation.AsCall()->arguments[0]->value.AsListArgument()->items)
        read(process, regionOf(process, item->value.AsTensorArgument()->value));
      for (int32_t result : operation.AsCall()->results)
        write(process, regionOf(process, result));
    }
    return true;
  }

  bool step(Process &process) {
    if (process.blockedBy && !process.blockedBy->hasEnded)
      return false;
    process.blockedBy = nullptr;
    if (process.task == process.stage->schedule.size())
      return false;
    const auto &instructions =
        process.stage->functions[process.stage->schedule[process.task].function()]->instructions;
    if (process.instruction == instructions.size()) {
      ++process.task;
      process.instruction = 0;
    } else if (execute(process, instructions[process.instruction]->operation)) {
      ++process.instruction;
    } else {
      return false;
    }
    return true;
  }

  Mesh mesh;
  std::vector<Placement> placements;
  std::vector<Process> processes;
  bool startsBlock;
  std::map<std::vector<int64_t>, Queues> groups;
  std::map<std::pair<int64_t, int64_t>, Queues> links;
};

} // namespace

bool runsCleanly(const plan::PlanT &plan, std::mt19937 &random) {
  try {
    Machine(plan).run(random);
    return true;
  } catch (const Failure &) {
    return false;
  }
}

} // namespace hp::sketch
