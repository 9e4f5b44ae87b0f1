// The key-value store where the ranks of a job meet: c10d's TCPStore, without its costly header.

#pragma once

#include "runtime/launch/Seat.h"

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>

namespace c10d {
class Store;
} // namespace c10d

namespace hp {

/// Copies share one connection. Each failure is an hp::Error.
class JobStore {
public:
  /// Rank 0 serves the store, unless the launcher does. The others wait up to `timeout` for it.
  JobStore(const Seat &seat, std::chrono::milliseconds timeout);

  /// The keys under `prefix`.
  JobStore within(const std::string &prefix) const;
  /// The same keys through a connection of their own, for another thread.
  JobStore reconnected() const;
  const c10::intrusive_ptr<c10d::Store> &handle() const { return *store; }

  bool has(const std::string &key) const;
  std::string get(const std::string &key) const;
  /// Waits for no reply, so a store that has stalled cannot hold it up.
  void set(const std::string &key, const std::string &value) const;
  /// Returns the sum. Counters start from 0.
  int64_t add(const std::string &key, int64_t amount) const;
  /// Sets `key` only if it holds `expected`. Returns what it holds afterwards.
  std::string replace(const std::string &key, const std::string &expected,
                      const std::string &value) const;

private:
  template <typename Action>
  auto attempt(Action action) const;
  JobStore through(const c10::intrusive_ptr<c10d::Store> &other) const;

  std::shared_ptr<c10::intrusive_ptr<c10d::Store>> store;
  /// "node03:29500"
  std::string address;
  /// Who serves it.
  std::string server;
};

} // namespace hp
