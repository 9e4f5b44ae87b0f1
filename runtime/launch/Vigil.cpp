// A roll call goes through these keys of the store:
//
//   OCCASION   counts the ranks that want one for this reason; the first of them calls it
//   calls      counts the roll calls; in a healthy job, reading it is all that a rank does
//   N/RANK     a rank's answer to call N: "MILLISECONDS OPERATION", or nothing if it does not wait
//   verdict    the message with which all ranks end

#include "runtime/launch/Vigil.h"

#include "runtime/Error.h"
#include "runtime/comm/Rendezvous.h"
#include "runtime/launch/Termination.h"

#include <condition_variable>
#include <format>
#include <mutex>

namespace hp {
namespace {

using namespace std::chrono_literals;

constexpr const char *kCalls = "calls", *kVerdict = "verdict";
constexpr const char *kSilence = "died, or been stopped or cut off";
constexpr auto kVigilInterval = 500ms;
/// Whoever takes longer to answer is silent.
constexpr auto kAnswerTime = 2s;
/// Likewise after SIGTERM, when a mistake would cost the job its last checkpoint.
constexpr auto kAnswerTimeWhenStopping = 5s;

/// False if the thread is to stop.
bool rest(const std::stop_token &stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  return !std::condition_variable_any().wait_for(lock, stop, kVigilInterval,
                                                 [&] { return stop.stop_requested(); });
}

std::string encodeAnswer(const std::optional<RankWait> &wait) {
  return wait ? std::format("{} {}", wait->lasted.count(), wait->operation) : "";
}

std::optional<RankWait> decodeAnswer(const std::string &answer) {
  if (answer.empty())
    return std::nullopt;
  return RankWait{answer.substr(answer.find(' ') + 1),
                  std::chrono::milliseconds(std::strtoll(answer.c_str(), nullptr, 10))};
}

} // namespace

Vigil::Vigil(Seat seat, std::chrono::milliseconds timeout, const Abort &abort)
    : seat(std::move(seat)), timeout(timeout), abort(abort) {
  if (!this->seat.launcher.empty())
    timekeeper = std::jthread([this](const std::stop_token &stop) { keepTime(stop); });
}

void Vigil::attend(const JobStore &round) {
  if (seat.launcher.empty())
    return;
  JobStore store = round.within("vigil").reconnected();
  lastReply = Clock::now();
  isAttending = true;
  speaker = std::jthread([this, store](const std::stop_token &stop) { converse(store, stop); });
}

std::string Vigil::explain(const std::string &cause) {
  if (!isAttending || !currentWait())
    return cause;
  wantsRollCall = true;
  for (const auto end = Clock::now() + 3 * kAnswerTime; Clock::now() < end;
       std::this_thread::sleep_for(20ms))
    if (Clock::now() - lastReply.load() > kVigilInterval + kAnswerTime)
      return blameStore();
  return cause;
}

std::string Vigil::blameStore() const {
  return std::format("{} has {}: the job's store that it serves at {}:{} does not answer{}",
                     seat.launcherServesStore ? seat.launcher : "rank 0", kSilence, seat.host,
                     seat.port, describeOwnWait(seat));
}

void Vigil::keepTime(const std::stop_token &stop) {
  Clock::time_point deadline = Clock::time_point::max();
  while (rest(stop)) {
    if (std::optional<RankWait> wait = currentWait(); wait && wait->lasted > timeout + kOverdue)
      // While the ranks meet, only the store can hold one up for so long.
      abort(isAttending ? explain(std::format("{} did not end within {}", wait->operation,
                                              describeTimeout(timeout)))
                        : blameStore());
    if (terminationRequested())
      deadline = std::min(deadline, Clock::now() + timeout);
    // A roll call that is under way will have more to say.
    if (Clock::now() > deadline && !wantsRollCall)
      abort(describeIgnoredTermination(timeout) + describeOwnWait(seat));
  }
}

void Vigil::converse(const JobStore &store, const std::stop_token &stop) try {
  bool hasCalledForFailure = false, hasCalledForStop = false;
  while (rest(stop)) {
    respond(store);
    if (wantsRollCall && !std::exchange(hasCalledForFailure, true))
      callRoll(store, "failure", kAnswerTime, stop);
    // A launcher that has lost a rank sends the others SIGTERM. They would wait for it in vain.
    if (std::optional<RankWait> wait = currentWait(); terminationRequested() && wait &&
                                                      wait->lasted > kVigilInterval &&
                                                      !std::exchange(hasCalledForStop, true))
      callRoll(store, "stop", kAnswerTimeWhenStopping, stop);
  }
} catch (const Error &) {
  // The store is lost. The rank's Membership knows whether that is a failure.
  return;
}

void Vigil::respond(const JobStore &store) {
  const int64_t calls = store.add(kCalls, 0);
  lastReply = Clock::now();
  while (callsAnswered < calls)
    store.set(std::format("{}/{}", ++callsAnswered, seat.rank), encodeAnswer(currentWait()));
  if (calls == 0 || !store.has(kVerdict))
    return;
  const std::string verdict = store.get(kVerdict);
  // The others have yet to read it, from a store that ends with this process.
  if (seat.rank == 0 && !seat.launcherServesStore)
    std::this_thread::sleep_for(2 * kVigilInterval);
  abort(verdict);
}

void Vigil::callRoll(const JobStore &store, const std::string &occasion, Clock::duration patience,
                     const std::stop_token &stop) {
  if (store.add(occasion, 1) != 1)
    return;
  const int64_t call = store.add(kCalls, 1);
  const Clock::time_point deadline = Clock::now() + patience;
  Attendance ranks;
  for (int64_t rank = 0; rank < seat.worldSize; ++rank) {
    const std::string key = std::format("{}/{}", call, rank);
    for (respond(store); !store.has(key) && Clock::now() < deadline; respond(store)) {
      // The job has ended well meanwhile, which is why the others no longer answer.
      if (stop.stop_requested())
        return;
      std::this_thread::sleep_for(20ms);
    }
    const bool hasAnswered = store.has(key);
    ranks.push_back(
        {rank, !hasAnswered, hasAnswered ? decodeAnswer(store.get(key)) : std::nullopt});
  }
  if (std::optional<std::string> verdict = blame(ranks, kSilence, timeout)) {
    store.set(kVerdict, *verdict);
    respond(store);
  }
}

std::string describeOwnWait(const Seat &seat) {
  return describeWaits({{.rank = seat.rank, .wait = currentWait()}});
}

} // namespace hp
