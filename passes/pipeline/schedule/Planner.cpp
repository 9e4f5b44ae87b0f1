// The search has three levels: the chunks, then the block's options with the cuts that suit them,
// then the order. An order depends only on the cuts, so transposing leaves it as it was.

#include "passes/pipeline/schedule/Planner.h"

#include "passes/pipeline/schedule/FixedOrders.h"
#include "passes/pipeline/schedule/GreedyOrder.h"
#include "passes/pipeline/schedule/Partition.h"
#include "passes/pipeline/schedule/Transposition.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <map>
#include <stdexcept>

namespace hp::schedule {
namespace {

using Cuts = std::vector<size_t>;

/// Of two candidates that differ by rounding, the earlier and simpler one wins.
constexpr double kTie = 1 - 1e-9;
/// More chunks mean more messages, whose work is not predicted. They must save this much.
constexpr double kWorthAChunk = 0.99;
/// Stages times micro-batches. It bounds the memory of the search.
constexpr int64_t kMostForwards = 1 << 20;

struct Named {
  std::string_view name;
  Timeline (*order)(const Body &);
  Layout layout;
  int64_t usualChunks;
  bool takesOtherChunks;
};

constexpr std::array kNamed = {
    Named{"1f1b", order1F1B, Layout::Loop, 1, false},
    Named{"interleaved", order1F1B, Layout::Loop, 2, true},
    Named{"gpipe", orderGPipe, Layout::Loop, 1, true},
    Named{"zb-h1", orderZBH1, Layout::Loop, 1, true},
    Named{"zbv", orderZBV, Layout::V, 2, false},
};

template <typename... Values>
[[noreturn]] void refuse(std::format_string<Values...> text, Values &&...values) {
  throw std::invalid_argument(std::format(text, std::forward<Values>(values)...));
}

/// Null for "auto".
const Named *findNamed(const std::string &schedule) {
  std::string name = schedule;
  for (char &letter : name)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (name == "auto")
    return nullptr;
  for (const Named &named : kNamed)
    if (named.name == name)
      return &named;
  refuse("there is no schedule '{}'; use gpipe, 1f1b, interleaved, zb-h1, zbv or auto", schedule);
}

void checkNumbers(const Request &request) {
  auto checkCount = [](std::string_view what, int64_t count) {
    if (count < 1)
      refuse("{} must be at least 1, but is {}", what, count);
  };
  checkCount("the number of ranks", request.ranks);
  checkCount("--microbatches", request.microbatches);
  checkCount("--chunks", request.chunks.value_or(1));
  checkCount("--activation-limit", request.activationLimit.value_or(1));
  auto checkCosts = [](std::initializer_list<double> costs) {
    for (double cost : costs)
      if (!std::isfinite(cost) || cost < 0)
        refuse("a predicted cost is {}, but must be finite and at least 0", cost);
  };
  for (const Segment &s : request.segments)
    checkCosts({s.forward, s.backward, s.weights, s.activationBytes, s.transfer});
  if (const std::optional<Block> &block = request.block)
    checkCosts({block->forward, block->backward, block->transfer, block->broadcast});
}

int64_t chunksOfCuts(const Request &request) {
  const int64_t stages = std::ssize(request.cuts) + 1, chunks = stages / request.ranks;
  if (stages % request.ranks != 0)
    refuse("--split makes {} stages, which {} ranks cannot share evenly; give it {} or {} cuts",
           stages, request.ranks, std::max<int64_t>(chunks, 1) * request.ranks - 1,
           (std::max<int64_t>(chunks, 1) + 1) * request.ranks - 1);
  if (request.chunks && *request.chunks != chunks)
    refuse("--split makes {} stages, {} for each of {} ranks, but --chunks is {}; leave it out",
           stages, chunks, request.ranks, *request.chunks);
  if (request.cuts.front() == 0 || request.cuts.back() >= request.segments.size() ||
      std::ranges::adjacent_find(request.cuts, std::greater_equal<>()) != request.cuts.end())
    refuse("--split leaves a stage empty; the cuts must rise, and lie within the model's {} parts",
           request.segments.size());
  return chunks;
}

/// The numbers of chunks to try, in rising order.
std::vector<int64_t> chunksToTry(const Request &request, const Named *named) {
  std::optional<int64_t> given = request.cuts.empty() ? request.chunks : chunksOfCuts(request);
  if (named && given && *given != named->usualChunks && !named->takesOtherChunks)
    refuse("{} gives each rank {} {}, but {} asks for {}; {}, or use --schedule auto", named->name,
           named->usualChunks, named->usualChunks == 1 ? "stage" : "stages",
           request.cuts.empty() ? "--chunks" : "--split", *given,
           request.cuts.empty()
               ? "leave that out"
               : std::format("name {} cuts", named->usualChunks * request.ranks - 1));
  const int64_t least = given.value_or(named ? named->usualChunks : 1);
  const int64_t segments = std::ssize(request.segments), room = segments / request.ranks;
  if (least > room)
    refuse("the model can be cut into at most {} {}, too few for {} ranks with {} each; use {}",
           segments, segments == 1 ? "stage" : "stages", request.ranks, least,
           room == 0 ? "fewer pipeline ranks"
           : given   ? "fewer chunks"
                     : "fewer pipeline ranks, or --schedule auto");
  const int64_t affordable = kMostForwards / request.ranks / request.microbatches;
  if (least > affordable)
    refuse("{} stages with {} micro-batches make more than {} forwards; use fewer of either",
           least * request.ranks, request.microbatches, kMostForwards);

  std::vector<int64_t> all = {least};
  if (!named && !given && request.ranks > 1)
    for (int64_t chunks = 2; chunks <= std::min({kMostChunks, room, affordable}); ++chunks)
      all.push_back(chunks);
  return all;
}

/// Each way to fill in the block's open options.
std::vector<std::optional<Block>> blocksToTry(const std::optional<Block> &open) {
  if (!open)
    return {std::nullopt};
  std::vector<std::optional<Block>> blocks;
  for (Sharing sharing : {Sharing::All, Sharing::First}) {
    for (BlockBackward backward : {BlockBackward::Recompute, BlockBackward::Owner}) {
      if (open->sharing.value_or(sharing) != sharing ||
          open->backwardBy.value_or(backward) != backward)
        continue;
      Block block = *open;
      block.sharing = sharing;
      block.backwardBy = backward;
      blocks.emplace_back(block);
      if (!block.isTrained)
        break;
    }
  }
  return blocks;
}

std::vector<Policy> policiesToTry(int64_t chunks) {
  using enum Policy::Preference;
  std::vector<Policy> policies;
  for (Policy::Preference preference : {Alternate, Forward, Backward})
    for (bool reserves : {false, true})
      for (double leastGap : {0.0, 0.5, 1.0})
        for (bool makesRoom : {false, true})
          if (!reserves || chunks > 1)
            policies.push_back({preference, reserves, leastGap, makesRoom});
  return policies;
}

class Search {
public:
  explicit Search(const Request &request) : request(request), named(findNamed(request.schedule)) {}

  Pipeline run() {
    std::optional<Pipeline> best;
    int64_t bestChunks = 0;
    for (int64_t chunks : chunksToTry(request, named)) {
      // One number of chunks may fail only because it divides the segments badly.
      if (best && chunks > bestChunks + 2)
        break;
      std::optional<double> toBeat;
      if (best)
        toBeat = best->seconds * kWorthAChunk;
      if (std::optional<Pipeline> found = bestWith(chunks, toBeat)) {
        best = std::move(found);
        bestChunks = chunks;
      }
    }
    if (!best)
      refuse("{} holds the activations of {:.3g} micro-batches on a rank, but --activation-limit "
             "is {}; raise that, or use --schedule auto",
             request.schedule, refusedPeak, request.activationLimit.value_or(0));
    return std::move(*best);
  }

private:
  struct Order {
    std::string name;
    Body body;
    Timeline timeline;
  };

  std::vector<Layout> layoutsFor(int64_t chunks) const {
    if (named)
      return {named->layout};
    return chunks == 1 ? std::vector{Layout::Loop} : std::vector{Layout::V, Layout::Loop};
  }

  std::vector<Cuts> cutsFor(int64_t chunks, const std::vector<double> &otherWork) const {
    if (!request.cuts.empty())
      return {request.cuts};
    if (request.cutsEvenly) {
      const auto stages = static_cast<size_t>(chunks * request.ranks);
      Cuts cuts;
      for (size_t stage = 1; stage < stages; ++stage)
        cuts.push_back(request.segments.size() * stage / stages);
      return {cuts};
    }
    std::vector<Cuts> all;
    for (Layout layout : layoutsFor(chunks)) {
      const Cuts even = balanceStages(request.segments, chunks, layout, otherWork);
      if (chunks > 1)
        all.push_back(balanceRanks(request.segments, even, layout, otherWork));
      all.push_back(even);
    }
    return all;
  }

  std::optional<Order> namedOrder(const Cuts &cuts) {
    Body body(request, cuts, named->layout);
    Timeline timeline = named->order(body);
    if (const double peak = body.peakActivations(timeline);
        request.activationLimit &&
        peak > static_cast<double>(*request.activationLimit) + kActivationSlack) {
      refusedPeak = peak;
      return std::nullopt;
    }
    return Order{std::string(named->name), std::move(body), std::move(timeline)};
  }

  std::optional<Order> searchOrder(const Cuts &cuts) const {
    const int64_t limit = request.activationLimit.value_or(request.ranks);
    const int64_t chunks = (std::ssize(cuts) + 1) / request.ranks;
    std::optional<Order> best;
    for (Layout layout : layoutsFor(chunks)) {
      const Body body(request, cuts, layout);
      const double least = body.leastSeconds();
      auto consider = [&](std::string_view name, auto makeOrder) {
        if (best && least >= best->timeline.makespan() * kTie)
          return;
        Timeline timeline = makeOrder();
        if ((!best || timeline.makespan() < best->timeline.makespan() * kTie) &&
            body.peakActivations(timeline) <= static_cast<double>(limit) + kActivationSlack)
          best = {std::format("auto ({}, {} {})", name, chunks, chunks == 1 ? "chunk" : "chunks"),
                  body, std::move(timeline)};
      };
      for (const Named &other : kNamed)
        if (other.layout == layout && (other.usualChunks == chunks || other.takesOtherChunks))
          consider(other.name, [&] { return other.order(body); });
      const std::string_view shape = chunks == 1 ? "line" : layout == Layout::V ? "v" : "loop";
      for (const Policy &policy : policiesToTry(chunks))
        consider(shape, [&] { return orderGreedily(body, limit, policy); });
    }
    return best;
  }

  /// No order of these stages beats the busiest rank.
  bool mayBeat(double seconds, const Cuts &cuts, int64_t chunks,
               const std::vector<double> &otherWork) const {
    return std::ranges::any_of(layoutsFor(chunks), [&](Layout layout) {
      return Body(request, cuts, layout).leastSeconds(otherWork) < seconds;
    });
  }

  std::optional<Pipeline> bestWith(int64_t chunks, std::optional<double> toBeat) {
    std::optional<Pipeline> best;
    std::map<Cuts, std::optional<Order>> orders;
    for (const std::optional<Block> &block : blocksToTry(request.block)) {
      const std::vector<double> otherWork =
          blockWork(block.value_or(Block()), request.ranks, request.microbatches);
      for (const Cuts &cuts : cutsFor(chunks, otherWork)) {
        if (toBeat && !mayBeat(*toBeat, cuts, chunks, otherWork))
          continue;
        auto [entry, isNew] = orders.try_emplace(cuts);
        std::optional<Order> &order = entry->second;
        if (isNew)
          order = named ? namedOrder(cuts) : searchOrder(cuts);
        if (!order)
          continue;
        Pipeline pipeline{order->name, cuts,
                          block ? addBlock(order->timeline, order->body, *block) : order->timeline,
                          block};
        pipeline.seconds =
            pipeline.timeline.makespan() +
            exchangeSeconds(block.value_or(Block()), request.ranks, request.microbatches);
        if (!toBeat || pipeline.seconds < *toBeat) {
          toBeat = pipeline.seconds * kTie;
          best = std::move(pipeline);
        }
      }
    }
    return best;
  }

  const Request &request;
  /// Null for "auto".
  const Named *const named;
  /// The activations of a named schedule that exceeded the limit.
  double refusedPeak = 0;
};

} // namespace

Pipeline planPipeline(const Request &request) {
  checkNumbers(request);
  Pipeline pipeline = Search(request).run();
  if (!request.block)
    return pipeline;
  Request other = request;
  // Other cuts may hold a little more, and the comparison is no reason to refuse.
  if (findNamed(request.schedule))
    other.activationLimit.reset();
  auto secondsUntransposed = [&] { return Search(withoutTransposing(other)).run().seconds; };
  pipeline.untransposedSeconds = secondsUntransposed();
  // Luckier cuts are no merit of transposing.
  if (request.cuts.empty() && !request.cutsEvenly && !pipeline.cuts.empty()) {
    other.cuts = pipeline.cuts;
    pipeline.untransposedSeconds = std::min(pipeline.untransposedSeconds, secondsUntransposed());
  }
  return pipeline;
}

Request withoutTransposing(Request request) {
  if (!request.block || request.segments.empty())
    return request;
  const Block block = *request.block;
  request.block.reset();
  if (request.cuts.empty() && !request.cutsEvenly) {
    request.segments.front().transfer = block.transfer;
    request.segments.insert(request.segments.begin(), Segment());
  }
  request.segments.front().forward += block.forward;
  // No other stage waits for the block's backward.
  request.segments.front().weights += block.isTrained ? block.backward : 0;
  return request;
}

std::optional<int64_t> usualChunks(const std::string &schedule) {
  const Named *named = findNamed(schedule);
  return named ? std::optional(named->usualChunks) : std::nullopt;
}

} // namespace hp::schedule
