#include "runtime/comm/Rendezvous.h"

#include "runtime/Error.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <algorithm>
#include <numeric>
#include <sstream>

namespace hp {
namespace {

/// The store's own errors carry a stack trace, and do not say what was being done.
template <typename Action>
auto usingStore(Action action) {
  try {
    return action();
  } catch (const c10::Error &error) {
    throw Error(std::string("lost the rendezvous store while connecting the ranks: ") +
                error.what_without_backtrace() + "; see whether the rank that hosts it has failed");
  }
}

} // namespace

Rendezvous::Rendezvous(const c10::intrusive_ptr<c10d::Store> &store, int64_t rank,
                       int64_t worldSize, std::chrono::milliseconds timeout)
    : store(std::make_shared<c10::intrusive_ptr<c10d::Store>>(store), store.get()), rank(rank),
      members(worldSize), limit(timeout) {
  if (!store)
    throw Error(std::to_string(worldSize) + " ranks need a store to meet through");
  std::iota(members.begin(), members.end(), 0);
}

Rendezvous Rendezvous::among(std::vector<int64_t> ranks) const {
  Rendezvous group = *this;
  group.members = std::move(ranks);
  group.round = 0;
  // The whole list would make each of its members' keys as long as the group is large.
  std::string list;
  for (int64_t member : group.members)
    list += std::to_string(member) + ",";
  group.prefix += "/among" + std::to_string(std::hash<std::string>()(list));
  return group;
}

int64_t Rendezvous::index() const { return std::ranges::find(members, rank) - members.begin(); }

std::string Rendezvous::describe() const { return listRanks(members); }

std::string Rendezvous::keyOf(int64_t member) const {
  return prefix + "/" + std::to_string(round) + "/" + std::to_string(member);
}

void Rendezvous::offer(std::span<const uint8_t> bytes) {
  ++round;
  offerBytes = bytes.size();
  waiting = std::make_shared<Waiting>("the connection of " + describe());
  deadline = std::chrono::steady_clock::now() + limit;
  usingStore([&] { store->set(keyOf(rank), std::vector<uint8_t>(bytes.begin(), bytes.end())); });
}

bool Rendezvous::collect(uint8_t *result) {
  std::vector<std::string> keys;
  keys.reserve(members.size());
  for (int64_t member : members)
    keys.push_back(keyOf(member));
  if (!usingStore([&] { return store->check(keys); })) {
    if (std::chrono::steady_clock::now() < deadline)
      return false;
    std::vector<int64_t> missing = members;
    std::erase_if(missing, [&](int64_t member) {
      return usingStore([&] { return store->check({keyOf(member)}); });
    });
    if (!missing.empty())
      throw Error(listRanks(missing) + " did not connect within " + describeTimeout(limit) +
                  "; look there for an earlier error, or raise --timeout");
  }
  for (const std::vector<uint8_t> &offer : usingStore([&] { return store->multiGet(keys); })) {
    if (offer.size() != offerBytes)
      throw Error(describe() + " disagree while connecting: one sent " +
                  std::to_string(offer.size()) + " bytes and another " +
                  std::to_string(offerBytes) + "; run the same build and settings on all ranks");
    result = std::ranges::copy(offer, result).out;
  }
  waiting.reset();
  return true;
}

std::string listRanks(const std::vector<int64_t> &ranks) {
  constexpr size_t kMostListed = 8;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < std::min(ranks.size(), kMostListed); ++i)
    text += (i == 0 ? "" : ", ") + std::to_string(ranks[i]);
  if (ranks.size() > kMostListed)
    text += " and " + std::to_string(ranks.size() - kMostListed) + " more";
  return text;
}

std::string describeTimeout(std::chrono::milliseconds timeout) {
  std::ostringstream text;
  text << std::chrono::duration<double>(timeout).count() << " s";
  return text.str();
}

} // namespace hp
