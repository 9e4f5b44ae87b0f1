#include "runtime/launch/Store.h"

#include "runtime/Error.h"
#include "runtime/launch/Listener.h"

#include <c10/util/Logging.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <nss.h>

#include <format>

namespace hp {
namespace {

constexpr int kLogOnlyFatal = 3;
constexpr const char *kVerdictKey = "verdict";
constexpr const char *kAgreed = "agreed";

double secondsOf(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

/// Lines of "name value".
std::string encode(const Terms &terms) {
  std::string text;
  for (const auto &[name, value] : terms)
    text += std::format("{} {}\n", name, value);
  return text;
}

std::string_view lineAround(std::string_view text, size_t position) {
  size_t begin = position == 0 ? 0 : text.rfind('\n', position - 1) + 1;
  return text.substr(begin, text.find('\n', position) - begin);
}

std::string judge(c10d::Store &store, int64_t worldSize, const std::string &ours) {
  for (int64_t rank = 1; rank < worldSize; ++rank) {
    std::string theirs;
    try {
      theirs = store.get_to_str(std::format("terms/{}", rank));
    } catch (const c10::Error &) {
      throw Error(std::format("rank {} of {} did not join within {} s; check that it has started, "
                              "or raise --timeout",
                              rank, worldSize, secondsOf(store.getTimeout())));
    }
    if (theirs == ours)
      continue;
    size_t position = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
    return std::format(
        "rank {} has {}, but rank 0 has {}; give all ranks the same plan and options", rank,
        lineAround(theirs, position), lineAround(ours, position));
  }
  return kAgreed;
}

} // namespace

c10::intrusive_ptr<c10d::Store> joinStore(const Seat &seat, std::chrono::milliseconds timeout) {
  // c10d logs each retry and failure with a stack trace, and then throws what we report.
  if (!processEnvironment("TORCH_CPP_LOG_LEVEL"))
    FLAGS_caffe2_log_level = kLogOnlyFatal;
  bool onLoopback = seat.host == "127.0.0.1" || seat.host == "localhost";
  // c10d looks up the name of each address for its log. Offline, DNS makes that take many seconds.
  if (onLoopback)
    ::__nss_configure_lookup("hosts", "files");
  c10d::TCPStoreOptions options{.port = seat.port,
                                .isServer = seat.rank == 0 && !seat.launcherServesStore,
                                .waitWorkers = false,
                                .timeout = timeout};
  // Left to itself, the store listens on all interfaces.
  if (options.isServer && seat.listener >= 0)
    options.masterListenFd = seat.listener;
  else if (options.isServer && onLoopback)
    options.masterListenFd = LoopbackListener(seat.port).socket.release();
  try {
    return c10::make_intrusive<c10d::PrefixStore>(
        "hyperplan/" + seat.attempt, c10::make_intrusive<c10d::TCPStore>(seat.host, options));
  } catch (const c10::Error &failure) {
    throw Error(std::format("cannot {} the job's store at {}:{} ({}); check MASTER_ADDR and "
                            "MASTER_PORT, or raise --timeout",
                            options.isServer ? "serve" : "reach", seat.host, seat.port,
                            failure.what_without_backtrace()));
  }
}

void agree(c10d::Store &store, const Seat &seat, const Terms &terms) {
  std::string verdict;
  if (seat.rank == 0) {
    verdict = judge(store, seat.worldSize, encode(terms));
    store.set(kVerdictKey, verdict);
  } else {
    try {
      store.set(std::format("terms/{}", seat.rank), encode(terms));
      // Longer than rank 0 waits, because it alone can tell who is absent.
      store.wait({kVerdictKey}, store.getTimeout() + std::chrono::seconds(1));
      verdict = store.get_to_str(kVerdictKey);
    } catch (const c10::Error &) {
      throw Error(std::format("rank 0 has ended, or has not confirmed within {} s that all ranks "
                              "have joined; see its output, or raise --timeout",
                              secondsOf(store.getTimeout())));
    }
  }
  if (verdict != kAgreed)
    throw Error(verdict);
}

} // namespace hp
