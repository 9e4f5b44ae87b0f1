// This rank's UCC context: its settings, its start and end, and the loop in which it waits.

#pragma once

#include "runtime/comm/Backend.h"

#include <ucc/api/ucc.h>

#include <exception>
#include <functional>

namespace hp {

class UccCommunicator;

/// Lets UCC exchange addresses through a rendezvous. It must stay in place while UCC uses it.
class UccBootstrap {
public:
  explicit UccBootstrap(Rendezvous rendezvous) : meeting(std::move(rendezvous)) {}
  UccBootstrap(const UccBootstrap &) = delete;
  UccBootstrap &operator=(const UccBootstrap &) = delete;

  const Rendezvous &rendezvous() const { return meeting; }
  ucc_oob_coll_t callbacks();
  /// What went wrong in a callback, if anything did: an exception cannot pass through UCC.
  const std::optional<std::string> &failure() const { return problem; }
  /// From now on exchanges end at once, with nothing.
  void close() { isClosed = true; }

private:
  template <typename Action>
  ucc_status_t guard(Action action);

  Rendezvous meeting;
  uint8_t *destination = nullptr;
  bool isClosed = false;
  std::optional<std::string> problem;
};

class UccContext final : public Backend {
public:
  UccContext(Rendezvous rendezvous, bool allLocal);
  ~UccContext() override;

  std::unique_ptr<Communicator> join(const std::vector<int64_t> &members) override;
  void progress() override;

  ucc_context_h handle() const { return context; }
  /// Makes progress until `isDone`. False if the timeout passes first. `describe` names the
  /// operation, if it takes long.
  bool waitUntil(const std::function<bool()> &isDone, const std::function<std::string()> &describe);
  /// Throws hp::Error if `status` is a failure to `action`.
  void check(ucc_status_t status, std::string_view action);
  /// Throws hp::Error, and leaves UCC's objects to the end of the process.
  [[noreturn]] void fail(const std::string &message);
  /// Whether UCC's objects may be destroyed. With work under way, that could wait for a dead peer.
  bool canShutDown() const { return !hasFailed && std::uncaught_exceptions() == 0; }
  /// Called by a communicator as it goes away.
  void leave(UccCommunicator &communicator);

private:
  /// Whether a transfer has ended, or a round of a collective has ended or begun.
  bool poll();

  UccBootstrap bootstrap;
  ucc_lib_h library = nullptr;
  ucc_context_h context = nullptr;
  std::vector<UccCommunicator *> communicators;
  bool hasFailed = false;
  /// A long wait that is under way, or has failed.
  std::optional<Waiting> waiting;
};

} // namespace hp
