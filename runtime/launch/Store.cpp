#include "runtime/launch/Store.h"

#include "runtime/Error.h"
#include "runtime/launch/Listener.h"

#include <c10/util/Logging.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <nss.h>

#include <format>

namespace hp {

using StoreHandle = c10::intrusive_ptr<c10d::Store>;

JobStore::JobStore(const Seat &seat, std::chrono::milliseconds timeout)
    : address(std::format("{}:{}", seat.host, seat.port)),
      server(seat.launcherServesStore ? seat.launcher + " on that machine" : "rank 0") {
  // c10d logs each retry and failure with a stack trace, and then throws what we report.
  constexpr int kLogOnlyFatal = 3;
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
  auto failure = [&](const std::string &cause) {
    return Error(std::format("cannot {} the job's store at {} ({}); check MASTER_ADDR and "
                             "MASTER_PORT{}",
                             options.isServer ? "serve" : "reach", address, cause,
                             options.isServer ? "" : ", see rank 0's output, or raise --timeout"));
  };
  if (!options.isServer) {
    // c10d's own retries come up to a minute apart, and overshoot the timeout.
    if (std::optional<std::string> cause = awaitListener(seat.host, seat.port, timeout))
      throw failure(*cause);
  } else if (seat.listener >= 0) {
    options.masterListenFd = seat.listener;
  } else if (onLoopback) {
    // Left to itself, the store listens on all interfaces.
    options.masterListenFd = LoopbackListener(seat.port).socket.release();
  }
  try {
    store = std::make_shared<StoreHandle>(c10::make_intrusive<c10d::TCPStore>(seat.host, options));
  } catch (const c10::Error &error) {
    throw failure(error.what_without_backtrace());
  }
}

template <typename Action>
auto JobStore::attempt(Action action) const {
  try {
    return action(**store);
  } catch (const c10::Error &) {
    throw Error(std::format("lost the job's store at {}, so {} has ended or cannot be reached; see "
                            "its output",
                            address, server));
  }
}

JobStore JobStore::through(const StoreHandle &other) const {
  JobStore result = *this;
  result.store = std::make_shared<StoreHandle>(other);
  return result;
}

JobStore JobStore::within(const std::string &prefix) const {
  return through(c10::make_intrusive<c10d::PrefixStore>(prefix, *store));
}

JobStore JobStore::reconnected() const {
  return through(attempt([](c10d::Store &keys) { return keys.clone(); }));
}

bool JobStore::has(const std::string &key) const {
  return attempt([&](c10d::Store &keys) { return keys.check({key}); });
}

std::string JobStore::get(const std::string &key) const {
  return attempt([&](c10d::Store &keys) { return keys.get_to_str(key); });
}

void JobStore::set(const std::string &key, const std::string &value) const {
  attempt([&](c10d::Store &keys) { keys.set(key, value); });
}

int64_t JobStore::add(const std::string &key, int64_t amount) const {
  return attempt([&](c10d::Store &keys) { return keys.add(key, amount); });
}

std::string JobStore::replace(const std::string &key, const std::string &expected,
                              const std::string &value) const {
  return attempt([&](c10d::Store &keys) { return keys.compareSet(key, expected, value); });
}

} // namespace hp
