#include "runtime/launch/Launcher.h"

#include "runtime/Error.h"
#include "runtime/comm/Rendezvous.h"
#include "runtime/launch/Blame.h"
#include "runtime/launch/Listener.h"
#include "runtime/launch/Termination.h"
#include "runtime/launch/WaitBoard.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>
#include <format>
#include <iostream>
#include <map>
#include <mutex>
#include <thread>

namespace hp {
namespace {

using Clock = std::chrono::steady_clock;

/// A pipe does not interleave writes of this size.
using Report = std::array<char, PIPE_BUF>;

std::string withRank(const Seat &seat, const std::string &message) {
  return seat.worldSize == 1 ? message : std::format("rank {}: {}", seat.rank, message);
}

void dieWithParent(pid_t parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent)
    ::_exit(1);
}

/// How a child has ended, or that it is stopped; `si_pid` is 0 if neither. It stays to be reaped.
siginfo_t peekAt(pid_t child) {
  siginfo_t info{};
  ::waitid(P_PID, child, &info, WEXITED | WSTOPPED | WNOHANG | WNOWAIT);
  return info;
}

/// For any end but a return, or the status 1 of a rank that reports its failure.
std::optional<std::string> describeDeath(int64_t rank, const siginfo_t &info) {
  if (info.si_code == CLD_KILLED || info.si_code == CLD_DUMPED)
    return std::format(
        "rank {} was ended by signal {} ({}){}", rank, info.si_status, ::strsignal(info.si_status),
        info.si_status == SIGKILL ? "; if nobody sent it, the machine ran out of memory" : "");
  if (info.si_code == CLD_EXITED && info.si_status > 1)
    return std::format("rank {} exited with status {}", rank, info.si_status);
  return std::nullopt;
}

/// While it exists, the signals that end a job or a rank wait until they are asked for.
class Signals {
public:
  Signals() {
    sigemptyset(&awaited);
    for (int number : {SIGCHLD, SIGINT, SIGTERM})
      sigaddset(&awaited, number);
    // Under nohup, a closed terminal must not end the job.
    struct sigaction hangUp{};
    if (::sigaction(SIGHUP, nullptr, &hangUp) == 0 && hangUp.sa_handler != SIG_IGN)
      sigaddset(&awaited, SIGHUP);
    // If our parent ignored it, the kernel would discard the ranks' statuses.
    std::signal(SIGCHLD, SIG_DFL);
    ::sigprocmask(SIG_BLOCK, &awaited, &before);
  }
  Signals(const Signals &) = delete;
  Signals &operator=(const Signals &) = delete;
  ~Signals() { restore(); }

  void restore() const { ::sigprocmask(SIG_SETMASK, &before, nullptr); }

  /// Returns -1 if none comes within a moment.
  int next() const {
    timespec moment{.tv_sec = 0, .tv_nsec = 200'000'000};
    return ::sigtimedwait(&awaited, nullptr, &moment);
  }

  [[noreturn]] void dieOf(int number) const {
    std::signal(number, SIG_DFL);
    restore();
    std::raise(number);
    ::_exit(128 + number);
  }

private:
  sigset_t awaited{}, before{};
};

class LocalRanks {
public:
  LocalRanks(int64_t ranks, std::chrono::milliseconds timeout) : timeout(timeout), waits(ranks) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0)
      throwSystemError("make a pipe");
    reports = Descriptor(ends[0]);
    reporter = Descriptor(ends[1]);
  }
  LocalRanks(const LocalRanks &) = delete;
  LocalRanks &operator=(const LocalRanks &) = delete;
  ~LocalRanks() { killAll(); }

  void start(const Seat &seat, const RankMain &rankMain) {
    pid_t launcher = ::getpid(), child = ::fork();
    if (child < 0)
      throwSystemError(std::format("start rank {}", seat.rank));
    if (child == 0)
      becomeRank(seat, rankMain, launcher);
    running.emplace(child, seat.rank);
  }

  void supervise() {
    size_t started = running.size();
    Clock::time_point deadline = Clock::time_point::max(), stopDeadline = deadline;
    while (!running.empty()) {
      int number = signals.next();
      if (number == SIGTERM && isTerminationDeferred())
        requestTermination();
      else if (number > 0 && number != SIGCHLD)
        stop(number);
      reap();
      if (Attendance ranks = attendance(); longestWait(ranks) > timeout + kOverdue)
        throw Error(blame(ranks, kStopped, timeout)
                        .value_or(std::format("the ranks' waits did not end within {}{}",
                                              describeTimeout(timeout), describeWaits(ranks))));
      if (terminationRequested())
        stopDeadline = std::min(stopDeadline, Clock::now() + timeout);
      if (!running.empty() && Clock::now() > stopDeadline) {
        Attendance ranks = attendance();
        throw Error(blame(ranks, kStopped, timeout)
                        .value_or(describeIgnoredTermination(timeout) + describeWaits(ranks)));
      }
      if (running.size() < started)
        deadline = std::min(deadline, Clock::now() + timeout);
      if (!running.empty() && Clock::now() > deadline)
        throw Error(std::format("rank {} did not end within --timeout of the others",
                                running.begin()->second));
    }
    if (terminationRequested())
      stop(SIGTERM);
  }

private:
  static constexpr const char *kStopped = "been stopped by a signal";

  [[noreturn]] void stop(int number) {
    killAll();
    std::cerr << std::format("{}: stopped by a signal ({}); all ranks have ended\n",
                             program_invocation_short_name, ::strsignal(number));
    signals.dieOf(number);
  }

  [[noreturn]] void becomeRank(const Seat &seat, const RankMain &rankMain,
                               pid_t launcher) noexcept {
    dieWithParent(launcher);
    // A terminal sends these to all of us. The launcher answers for the job.
    std::signal(SIGINT, SIG_IGN);
    std::signal(SIGHUP, SIG_IGN);
    signals.restore();
    waits[seat.rank].claim();
    rankMain(seat, [&](const std::string &message) {
      Report report{};
      withRank(seat, message).copy(report.data(), report.size() - 1);
      // If the pipe is full, it holds earlier causes.
      std::ignore = ::write(reporter.get(), report.data(), report.size());
      ::_exit(1);
    });
    // Not exit(): the libraries' exit handlers belong to the launcher.
    ::_exit(0);
  }

  /// Of the ranks that have not yet succeeded.
  Attendance attendance() const {
    Attendance ranks;
    for (const auto &[child, rank] : running) {
      const siginfo_t info = peekAt(child);
      const bool isSilent = info.si_code == CLD_STOPPED || describeDeath(rank, info);
      ranks.push_back({rank, isSilent, isSilent ? std::nullopt : waits[rank].read()});
    }
    // Process ids wrap round.
    std::ranges::sort(ranks, {}, &RankStatus::rank);
    return ranks;
  }

  /// Throws if a rank has failed.
  void reap() {
    for (auto child = running.begin(); child != running.end();) {
      const auto [pid, rank] = *child;
      const siginfo_t info = peekAt(pid);
      if (info.si_pid == 0 || info.si_code == CLD_STOPPED) {
        ++child;
        continue;
      }
      if (info.si_code != CLD_EXITED || info.si_status != 0)
        throw Error(explainFailure(rank, describeDeath(rank, info) || waits[rank].read()));
      ::waitpid(pid, nullptr, 0);
      child = running.erase(child);
    }
  }

  /// A dead or stalled rank is the cause of whatever the others report.
  std::string explainFailure(int64_t failed, bool involvesOthers) const {
    if (involvesOthers && longestWait(attendance()) < timeout)
      letRanksSettle();
    const Attendance ranks = attendance();
    for (const auto &[child, rank] : running)
      if (std::optional<std::string> death = describeDeath(rank, peekAt(child)))
        return *death + describeWaits(ranks);
    if (involvesOthers && longestWait(ranks) >= timeout)
      if (std::optional<std::string> verdict = blame(ranks, kStopped, timeout))
        return *verdict;
    Report first{};
    if (::read(reports.get(), first.data(), first.size()) > 0)
      return first.data();
    return std::format("rank {} exited with status 1", failed);
  }

  /// Gives each rank a moment to come to its next wait, or to finish dying.
  void letRanksSettle() const {
    using namespace std::chrono_literals;
    auto hasSettled = [&](const auto &child) {
      return peekAt(child.first).si_pid != 0 || waits[child.second].read();
    };
    const auto end = Clock::now() + std::min<std::chrono::milliseconds>(timeout, 2s);
    while (!std::ranges::all_of(running, hasSettled) && Clock::now() < end)
      std::this_thread::sleep_for(10ms);
  }

  void killAll() {
    for (const auto &[child, rank] : running)
      ::kill(child, SIGKILL);
    for (const auto &[child, rank] : running)
      TEMP_FAILURE_RETRY(::waitpid(child, nullptr, 0));
    running.clear();
  }

  std::chrono::milliseconds timeout;
  WaitBoard waits;
  Signals signals;
  Descriptor reports, reporter;
  /// Their ranks, by process id.
  std::map<pid_t, int64_t> running;
};

} // namespace

void launchLocalRanks(int64_t ranks, std::chrono::milliseconds timeout, const RankMain &rankMain) {
  LocalRanks children(ranks, timeout);
  // It listens before any rank starts, so none has to retry.
  std::optional<LoopbackListener> listener;
  Seat seat{.worldSize = ranks, .localSize = ranks};
  if (ranks > 1) {
    listener.emplace();
    seat.port = listener->port;
    seat.listener = listener->socket.get();
  }
  for (; seat.rank < ranks; seat.localRank = ++seat.rank) {
    children.start(seat, rankMain);
    // Rank 0 has it now. Any other copy would go on accepting connections after its death.
    listener.reset();
    seat.listener = -1;
  }
  children.supervise();
}

void runAssignedRank(const Seat &seat, const RankMain &rankMain) {
  if (processEnvironment("TORCHELASTIC_RUN_ID"))
    dieWithParent(::getppid());
  rankMain(seat, [&](const std::string &message) {
    // Of two threads that fail at once, only the first is heard.
    static std::mutex speaking;
    std::scoped_lock lock(speaking);
    // Mostly all ranks fail alike. The first on each machine says why, and torchrun then ends the
    // others before they repeat it.
    if (seat.localRank != 0) {
      std::signal(SIGTERM, SIG_DFL);
      std::this_thread::sleep_for(std::chrono::seconds(2));
    }
    std::cerr << std::format("{}: error: {}\n", program_invocation_short_name,
                             withRank(seat, message));
    ::_exit(1);
  });
  if (terminationRequested())
    Signals().dieOf(SIGTERM);
}

} // namespace hp
