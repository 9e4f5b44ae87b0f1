#include "runtime/comm/UccContext.h"

#include "runtime/Error.h"
#include "runtime/comm/UccCommunicator.h"

#include <algorithm>
#include <cstdlib>
#include <thread>

namespace hp {
namespace {

using namespace std::chrono_literals;

/// UCX takes its settings only from the environment. What the user has put there stays.
void chooseSettings(bool allLocal) {
  auto setDefault = [](const char *name, const char *value) { setenv(name, value, 0); };
  // The other layers are for GPUs, and for reductions that we do not ask of UCC.
  setDefault("UCC_CLS", "basic");
  setDefault("UCC_TLS", "ucp");
  // Each failure becomes an exception, which UCC would precede with several lines of its own.
  if (!std::getenv("UCC_LOG_LEVEL"))
    for (const char *name : {"UCC_LOG_LEVEL", "UCC_CL_BASIC_LOG_LEVEL", "UCC_TL_UCP_LOG_LEVEL"})
      setDefault(name, "fatal");
  // "sm" includes reading a peer's memory directly, where the kernel allows it. That takes one copy
  // where a shared buffer takes two, and goes on while the sender computes.
  if (allLocal) {
    setDefault("UCX_TLS", "self,sm");
    setDefault("UCX_NET_DEVICES", "lo");
  }
}

} // namespace

template <typename Action>
ucc_status_t UccBootstrap::guard(Action action) {
  if (isClosed)
    return UCC_OK;
  try {
    return problem ? UCC_ERR_NO_MESSAGE : action();
  } catch (const std::exception &error) {
    problem = error.what();
    return UCC_ERR_NO_MESSAGE;
  }
}

ucc_oob_coll_t UccBootstrap::callbacks() {
  ucc_oob_coll_t calls{};
  // UCC has one exchange under way at a time, so this object serves as its request.
  calls.allgather = [](void *source, void *result, size_t bytes, void *info, void **request) {
    auto *self = static_cast<UccBootstrap *>(info);
    *request = self;
    self->destination = static_cast<uint8_t *>(result);
    return self->guard([&] {
      self->meeting.offer({static_cast<const uint8_t *>(source), bytes});
      return UCC_OK;
    });
  };
  calls.req_test = [](void *request) {
    auto *self = static_cast<UccBootstrap *>(request);
    return self->guard([&] {
      if (self->meeting.collect(self->destination))
        return UCC_OK;
      // UCC spins on this, and the store and the other ranks need the cores.
      std::this_thread::sleep_for(500us);
      return UCC_INPROGRESS;
    });
  };
  calls.req_free = [](void *) { return UCC_OK; };
  calls.coll_info = this;
  calls.n_oob_eps = meeting.size();
  calls.oob_ep = meeting.index();
  return calls;
}

UccContext::UccContext(Rendezvous rendezvous, bool allLocal) : bootstrap(std::move(rendezvous)) {
  chooseSettings(allLocal);

  ucc_lib_config_h libraryConfig = nullptr;
  check(ucc_lib_config_read(nullptr, nullptr, &libraryConfig), "read its settings");
  ucc_lib_params_t libraryParams{.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE,
                                 .thread_mode = UCC_THREAD_SINGLE};
  ucc_status_t status = ucc_init(&libraryParams, libraryConfig, &library);
  ucc_lib_config_release(libraryConfig);
  check(status, "start");

  ucc_context_config_h config = nullptr;
  check(ucc_context_config_read(library, nullptr, &config), "read its settings");
  ucc_context_params_t params{.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = bootstrap.callbacks()};
  status = ucc_context_create(library, &params, config, &context);
  ucc_context_config_release(config);
  if (const std::optional<std::string> &problem = bootstrap.failure())
    fail(*problem);
  check(status, "connect the ranks");
}

UccContext::~UccContext() {
  if (!canShutDown())
    return;
  // UCC would end with a barrier through the store, whose host may have left already.
  bootstrap.close();
  ucc_context_destroy(context);
  ucc_finalize(library);
}

std::unique_ptr<Communicator> UccContext::join(const std::vector<int64_t> &members) {
  auto communicator =
      std::make_unique<UccCommunicator>(*this, bootstrap.rendezvous().among(members));
  communicators.push_back(communicator.get());
  return communicator;
}

void UccContext::leave(UccCommunicator &communicator) {
  hasFailed = hasFailed || communicator.isBusy();
  std::erase(communicators, &communicator);
}

bool UccContext::poll() {
  check(ucc_context_progress(context), "make progress");
  bool moved = false;
  for (UccCommunicator *communicator : communicators)
    moved = communicator->advance() || moved;
  return moved;
}

void UccContext::progress() {
  while (std::ranges::any_of(communicators, &UccCommunicator::isBusy))
    if (!poll())
      return;
}

bool UccContext::waitUntil(const std::function<bool()> &isDone,
                           const std::function<std::string()> &describe) {
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
  Clock::time_point lastMove = start, now = start;
  for (bool hasRunOut = false; !isDone();) {
    if (hasRunOut)
      return false;
    if (!waiting && now - start >= kNoticeableWait)
      waiting.emplace(describe(), start);
    bool moved = poll();
    now = Clock::now();
    if (moved)
      lastMove = now;
    else if (std::chrono::floor<std::chrono::milliseconds>(now - start) >=
             bootstrap.rendezvous().timeout())
      hasRunOut = true;
    else if (now - lastMove > 1s) // A peer is loading or saving, and microseconds no longer count.
      std::this_thread::sleep_for(50us);
    else // The rank that we wait for may need this very core.
      std::this_thread::yield();
  }
  waiting.reset();
  return true;
}

void UccContext::check(ucc_status_t status, std::string_view action) {
  if (status < 0)
    fail("UCC failed to " + std::string(action) + ": " + ucc_status_string(status) +
         "; check the UCC_ and UCX_ environment variables, and set UCC_LOG_LEVEL=warn for details");
}

void UccContext::fail(const std::string &message) {
  hasFailed = true;
  throw Error(message);
}

std::unique_ptr<Backend> connectThroughUcc(Rendezvous rendezvous, bool allLocal) {
  return std::make_unique<UccContext>(std::move(rendezvous), allLocal);
}

} // namespace hp
