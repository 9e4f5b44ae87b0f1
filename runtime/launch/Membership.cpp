// The ranks meet in numbered rounds, each of which has its own keys and one state:
//
//   open -> agreed        rank 0 has counted all ranks
//   open -> refused: WHY  a rank differs from rank 0, cannot start, or is tired of waiting
//   any  -> over: WHY     the round is of no more use; ranks that train in it stop
//
// torchrun's store outlives a restart, with all its keys. Its count of restarts cannot tell the
// attempts apart: a node that restarts because another has failed does not count that, and with a
// static rendezvous it is not restarted at all. So each new rank 0 opens a new round, and any other
// rank that finds its seat taken ends that round, and waits for the next.

#include "runtime/launch/Membership.h"

#include "runtime/Error.h"
#include "runtime/launch/Vigil.h"

#include <algorithm>
#include <condition_variable>
#include <format>
#include <mutex>
#include <sstream>

namespace hp {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr const char *kState = "state", *kOpen = "open", *kAgreed = "agreed";
constexpr const char *kRefused = "refused: ", *kOver = "over: ";
/// How long a job that cannot start waits for its other ranks, only to tell them so.
constexpr std::chrono::milliseconds kGrace = 10s;

std::string reasonIn(const std::string &state) { return state.substr(state.find(' ') + 1); }
std::string seatOf(int64_t rank) { return std::format("seat/{}", rank); }

/// Asks ever less often, because a thousand ranks may be waiting for one.
template <typename Condition>
bool pollUntil(Clock::time_point deadline, Condition isMet) {
  for (auto pause = 1ms; !isMet(); pause = std::min(2 * pause, 100ms)) {
    if (Clock::now() >= deadline)
      return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

std::string encode(const Terms &terms) {
  std::string text;
  for (const auto &[name, value] : terms)
    text.append(name).append(1, '\0').append(value).append(1, '\0');
  return text;
}

Terms decode(const std::string &text) {
  Terms terms;
  std::istringstream in(text);
  for (std::string name; std::getline(in, name, '\0');)
    std::getline(in, terms[name], '\0');
  return terms;
}

/// Those of `terms` that `others` lacks: "--lr 0.5 and --seed 3".
std::string describeOwn(const Terms &terms, const Terms &others) {
  std::string text;
  for (const auto &[name, value] : terms)
    if (auto other = others.find(name); other == others.end() || other->second != value)
      text += std::format("{}{} {}", text.empty() ? "" : " and ", name, value);
  return text.empty() ? "no such setting" : text;
}

/// One rank's way through the rounds, until one is agreed or refused.
class RollCall {
public:
  /// `obstacle` is why this rank cannot start, if it cannot.
  RollCall(const JobStore &job, const Seat &seat, std::chrono::milliseconds timeout, Terms terms,
           std::optional<std::string> obstacle)
      : job(job), round(job), seat(seat), timeout(timeout), deadline(Clock::now() + timeout),
        terms(std::move(terms)), obstacle(std::move(obstacle)), newestAtStart(job.add("rounds", 0)),
        next(std::max<int64_t>(newestAtStart, 1)) {
    this->terms.emplace("a world size of", std::to_string(seat.worldSize));
  }

  JobStore run() {
    std::string state;
    do {
      if (seat.rank == 0)
        openRound();
      else
        findRound();
      state = awaitDecision();
    } while (state.starts_with(kOver));
    if (state != kAgreed)
      fail(reasonIn(state));
    return round;
  }

private:
  void openRound() {
    int64_t number = job.add("rounds", 1);
    job.within(std::to_string(number - 1)).set(kState, kOver + restarted());
    round = job.within(std::to_string(number));
    round.add(seatOf(0), 1);
    round.set("terms", encode(terms));
    round.set(kState, obstacle ? kRefused + *obstacle : kOpen);
  }

  void findRound() {
    while (true) {
      const int64_t number = next++;
      round = job.within(std::to_string(number));
      if (!pollUntil(deadline, [&] { return round.has(kState); }))
        throw Error(absence(0));
      if (round.get(kState).starts_with(kOver))
        continue;
      if (round.add(seatOf(seat.rank), 1) == 1)
        break;
      // Whoever has taken a seat since this process began is not its predecessor.
      if (number > newestAtStart)
        object(std::format("two processes claim to be rank {}; give each its own", seat.rank));
      for (const char *live : {kOpen, kAgreed})
        round.replace(kState, live, kOver + restarted());
    }
    if (obstacle)
      object(*obstacle);
    if (Terms first = decode(round.get("terms")); first != terms)
      object(std::format("rank {} has {}, but rank 0 has {}; give all ranks the same plan, options "
                         "and world size",
                         seat.rank, describeOwn(terms, first), describeOwn(first, terms)));
  }

  std::string awaitDecision() {
    round.add("present", 1);
    std::string state;
    auto isDecided = [&] {
      bool isComplete = seat.rank == 0 && round.add("present", 0) == seat.worldSize;
      state = isComplete ? round.replace(kState, kOpen, kAgreed) : round.get(kState);
      return state != kOpen;
    };
    if (pollUntil(deadline, isDecided))
      return state;
    int64_t absent = 0;
    while (absent < seat.worldSize && round.has(seatOf(absent)))
      ++absent;
    // If all seats are taken, it is rank 0 that has stopped counting.
    return round.replace(kState, kOpen, kRefused + absence(absent % seat.worldSize));
  }

  [[noreturn]] void object(const std::string &reason) {
    std::string state = round.replace(kState, kOpen, kRefused + reason);
    // The others did not wait for a rank that they knew nothing of.
    if (state == kAgreed)
      round.set(kState, kOver + reason);
    fail(state.starts_with(kRefused) ? reasonIn(state) : reason);
  }

  /// The store ends with rank 0, or under torchrun with any rank of its machine. Those stay until
  /// all have read the refusal.
  [[noreturn]] void fail(const std::string &reason) {
    const Clock::time_point now = Clock::now(), soon = now + 1s;
    const Clock::time_point end = std::clamp<Clock::time_point>(deadline, soon, now + kGrace);
    round.set(std::format("told/{}", seat.rank), std::to_string(seat.worldSize));
    if (seat.rank == 0) {
      // Any rank may be the one that knows how many there are.
      for (int64_t rank = 0, ranks = 1; rank < ranks; ++rank)
        if (std::string key = std::format("told/{}", rank);
            pollUntil(end, [&] { return round.has(key); }))
          ranks = std::max<int64_t>(ranks, std::stoll(round.get(key)));
      std::this_thread::sleep_until(soon);
      round.set(kState, kOver + reason);
    } else if (seat.launcherServesStore && seat.rank == seat.localRank) {
      pollUntil(end, [&] { return round.get(kState).starts_with(kOver); });
    }
    throw Error(reason);
  }

  std::string restarted() const { return std::format("rank {} has been restarted", seat.rank); }

  std::string absence(int64_t rank) const {
    return std::format("rank {} of {} did not join within {} s; check that it has started, or "
                       "raise --timeout",
                       rank, seat.worldSize, std::chrono::duration<double>(timeout).count());
  }

  JobStore job, round;
  const Seat &seat;
  std::chrono::milliseconds timeout;
  Clock::time_point deadline;
  Terms terms;
  std::optional<std::string> obstacle;
  int64_t newestAtStart;
  /// The round that a rank other than 0 tries next.
  int64_t next;
};

JobStore connect(const Seat &seat, std::chrono::milliseconds timeout) {
  return JobStore(seat, timeout).within("hyperplan/" + seat.job);
}

} // namespace

JobStore Membership::join(const Terms &terms, const Abort &abort) {
  hasTriedToJoin = true;
  std::optional<Waiting> waiting(std::in_place, "the connection to the job's store");
  job = connect(seat, timeout);
  waiting.emplace("the meeting before step 1");
  round = RollCall(*job, seat, timeout, terms, std::nullopt).run();
  // Our own launcher sees all its ranks, and ends them itself.
  if (!seat.launcher.empty())
    watcher = std::jthread([this, &abort, store = round->reconnected()](
                               const std::stop_token &stop) { watch(store, abort, stop); });
  return *round;
}

void Membership::watch(const JobStore &store, const Abort &abort,
                       const std::stop_token &stop) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  try {
    while (!sleeper.wait_for(lock, stop, 500ms, [&] { return stop.stop_requested(); }))
      if (std::string state = store.get(kState); state != kAgreed)
        abort("stopping, because " + reasonIn(state));
  } catch (const Error &loss) {
    // By then this rank has come to the operation in which it misses the store's rank.
    std::this_thread::sleep_for(4 * kNoticeableWait);
    if (!isEnding)
      abort(loss.what() + describeOwnWait(seat));
  }
}

void Membership::leave(const std::string &cause) try {
  if (seat.launcher.empty() || seat.worldSize == 1)
    return;
  watcher.request_stop();
  if (round) {
    round->set(kState, std::format("{}rank {} has failed: {}", kOver, seat.rank, cause));
  } else if (!hasTriedToJoin) {
    const std::chrono::milliseconds patience = std::min(timeout, kGrace);
    RollCall(connect(seat, patience), seat, patience, {},
             std::format("rank {} cannot start: {}", seat.rank, cause))
        .run();
  }
} catch (const Error &) {
  // It is our own refusal, or the others are out of reach. Either way, `cause` is what to report.
  return;
}

} // namespace hp
