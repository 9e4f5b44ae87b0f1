#include "runtime/executor/Links.h"

#include "runtime/Error.h"

#include <algorithm>
#include <format>

namespace hp {

void Links::start(const Name &name, std::span<std::byte> memory, c10::ScalarType dtype,
                  int64_t peer) {
  Transfer transfer{name, memory, {}};
  auto count = static_cast<int64_t>(memory.size() / c10::elementSize(dtype));
  if (peer == pipeline.index())
    meetSelf(transfer);
  else if (name.isSend)
    transfer.request = pipeline.send(memory.data(), count, dtype, peer, stream);
  else
    transfer.request = pipeline.receive(memory.data(), count, dtype, peer, stream);
  inFlight.push_back(transfer);
}

/// The later of the two ends copies.
void Links::meetSelf(Transfer &transfer) {
  auto other = std::ranges::find_if(inFlight, [&](const Transfer &earlier) {
    return earlier.awaitsSelf && earlier.name.isSend != transfer.name.isSend;
  });
  transfer.awaitsSelf = other == inFlight.end();
  if (transfer.awaitsSelf)
    return;
  other->awaitsSelf = false;
  std::span<std::byte> from = transfer.memory, to = other->memory;
  if (!transfer.name.isSend)
    std::swap(from, to);
  copyBytes(to.data(), from.data(), std::ssize(from), stream.device());
}

void Links::finish(const Name &name) {
  auto transfer = std::ranges::find(inFlight, name, &Transfer::name);
  if (transfer->awaitsSelf)
    throw Error(std::format("the plan waits for a transfer of value {} within one rank before it "
                            "starts the other end; compile it again with hp-opt",
                            name.value));
  pipeline.wait(transfer->request, stream);
  inFlight.erase(transfer);
}

} // namespace hp
