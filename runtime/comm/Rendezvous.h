// Small exchanges through the key-value store, by which ranks learn each other's addresses.

#pragma once

#include "runtime/comm/Waiting.h"

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace c10d {
class Store;
} // namespace c10d

namespace hp {

/// Exchanges among one list of ranks. Of an object and its copies, only one may make any.
class Rendezvous {
public:
  /// Among all ranks.
  Rendezvous(const c10::intrusive_ptr<c10d::Store> &store, int64_t rank, int64_t worldSize,
             std::chrono::milliseconds timeout);
  /// Among `ranks`, which include this one. Its keys are apart from this object's, even if it has
  /// the same members.
  Rendezvous among(std::vector<int64_t> ranks) const;

  int64_t size() const { return std::ssize(members); }
  int64_t index() const;
  const std::vector<int64_t> &ranks() const { return members; }
  int64_t rankOf(int64_t member) const { return members[member]; }
  std::chrono::milliseconds timeout() const { return limit; }
  std::string describe() const;

  /// Offers this member's bytes for the next exchange.
  void offer(std::span<const uint8_t> bytes);
  /// Writes all members' offers end to end, or returns false if some are still to come. Throws
  /// hp::Error, naming those, once the timeout has passed since this member's offer.
  bool collect(uint8_t *result);

private:
  std::string keyOf(int64_t member) const;

  /// Not an intrusive_ptr, for which every user would need the store's costly header.
  std::shared_ptr<c10d::Store> store;
  std::string prefix = "comm/all";
  int64_t rank;
  std::vector<int64_t> members;
  std::chrono::milliseconds limit;
  int64_t round = 0;
  size_t offerBytes = 0;
  std::chrono::steady_clock::time_point deadline;
  /// From an offer until all have come.
  std::shared_ptr<Waiting> waiting;
};

/// "ranks 0, 2, 4, 6", cut short if there are many.
std::string listRanks(const std::vector<int64_t> &ranks);
/// "1.5 s"
std::string describeTimeout(std::chrono::milliseconds timeout);
/// Why a timeout may have passed.
inline constexpr const char *kStuckRank =
    "one of them has died or is stuck, or --timeout is too short";

} // namespace hp
