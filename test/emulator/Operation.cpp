#include "test/emulator/Operation.h"

#include "test/emulator/Memory.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace hp::emulator {
namespace {

template <typename Element>
Element combine(Element a, Element b, ncclRedOp_t reduction) {
  if (reduction == ncclMax || reduction == ncclMin)
    return (a < b) == (reduction == ncclMax) ? b : a;
  // Integers wrap round.
  using Wide = std::conditional_t<std::is_integral_v<Element>, uint64_t, Element>;
  return static_cast<Element>(reduction == ncclProd ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
}

/// Like NCCL, it rounds to the element's type after every term.
template <typename Element>
void reduce(const Operation &operation, const std::byte *inbox) {
  const auto *terms = reinterpret_cast<const Element *>(inbox);
  auto *result = reinterpret_cast<Element *>(behind(operation.result));
  for (size_t i = 0; i < operation.count; ++i) {
    Element total = terms[i];
    for (int rank = 1; rank < operation.size; ++rank)
      total = combine(total, terms[rank * operation.count + i], operation.reduction);
    if (operation.reduction == ncclAvg)
      total = static_cast<Element>(total / static_cast<Element>(operation.size));
    result[i] = total;
  }
}

struct Type {
  const char *name;
  size_t bytes;
  void (*reduce)(const Operation &, const std::byte *);
};

template <typename Element>
constexpr Type typeOf(const char *name) {
  return {name, sizeof(Element), reduce<Element>};
}

/// In the order of ncclDataType_t. The 8-bit floats need a later GPU than the emulated one.
constexpr std::array kTypes = {typeOf<int8_t>("int8"),       typeOf<uint8_t>("uint8"),
                               typeOf<int32_t>("int32"),     typeOf<uint32_t>("uint32"),
                               typeOf<int64_t>("int64"),     typeOf<uint64_t>("uint64"),
                               typeOf<c10::Half>("float16"), typeOf<float>("float32"),
                               typeOf<double>("float64"),    typeOf<c10::BFloat16>("bfloat16")};
constexpr std::array kReductions = {"sum", "product", "maximum", "minimum", "average"};
constexpr std::array kNames = {"ncclAllGather",     "ncclAllReduce", "ncclBroadcast",
                               "ncclReduceScatter", "ncclSend",      "ncclRecv"};

bool reduces(Kind kind) { return kind == Kind::AllReduce || kind == Kind::ReduceScatter; }
bool sendsBlocks(Kind kind) { return kind == Kind::ReduceScatter; }
bool receivesBlocks(Kind kind) { return kind == Kind::AllGather; }

size_t blockBytes(const Operation &operation) {
  return operation.count * kTypes.at(operation.type).bytes;
}

Access sourceOf(const Operation &operation) {
  if (operation.kind == Kind::Recv ||
      (operation.kind == Kind::Broadcast && operation.rank != operation.other))
    return {};
  return {operation.source,
          blockBytes(operation) * (sendsBlocks(operation.kind) ? operation.size : 1), false};
}

Access resultOf(const Operation &operation) {
  if (operation.kind == Kind::Send)
    return {};
  // A root that broadcasts in place changes nothing.
  bool writes = operation.kind != Kind::Broadcast || sourceOf(operation).data != operation.result;
  return {operation.result,
          blockBytes(operation) * (receivesBlocks(operation.kind) ? operation.size : 1), writes};
}

/// The one overlap that nccl.h allows.
bool isInPlace(const Operation &operation) {
  const auto *source = static_cast<const std::byte *>(operation.source);
  const auto *result = static_cast<const std::byte *>(operation.result);
  size_t own = operation.rank * blockBytes(operation);
  switch (operation.kind) {
  case Kind::AllGather:
    return source == result + own;
  case Kind::ReduceScatter:
    return result == source + own;
  default:
    return source == result;
  }
}

std::string purposeOf(const Operation &operation) {
  std::string purpose = operation.isTransfer() ? "transfer" : operation.name();
  purpose += " of " + std::to_string(operation.count) + " " + kTypes.at(operation.type).name;
  if (reduces(operation.kind))
    purpose += std::string(" by ") + kReductions.at(operation.reduction);
  if (operation.kind == Kind::Broadcast)
    purpose += " from rank " + std::to_string(operation.other);
  return purpose;
}

} // namespace

std::string Operation::name() const { return kNames.at(static_cast<size_t>(kind)); }

std::optional<std::string> Operation::flaw(int device) const {
  if (static_cast<size_t>(type) >= kTypes.size())
    return "there is no type " + std::to_string(type);
  if (static_cast<size_t>(reduction) >= kReductions.size())
    return "there is no reduction " + std::to_string(reduction);
  if (other < 0 || other >= size)
    return "there is no rank " + std::to_string(other) + " among " + std::to_string(size);
  for (const Access &access : accesses()) {
    if (access.bytes != 0 && deviceOf(access.data, access.bytes) != device)
      return "a buffer does not lie in the memory of device " + std::to_string(device);
    if (reinterpret_cast<uintptr_t>(access.data) % kTypes.at(type).bytes != 0)
      return "a buffer is misaligned";
  }
  if (sharedBytes(sourceOf(*this), resultOf(*this)) != 0 && !isInPlace(*this))
    return "the buffers overlap, but not in place";
  return std::nullopt;
}

std::vector<Access> Operation::accesses() const { return {sourceOf(*this), resultOf(*this)}; }

std::vector<Message> Operation::messages(std::vector<std::byte> &inbox) const {
  std::string purpose = purposeOf(*this);
  size_t bytes = blockBytes(*this);
  if (isTransfer()) {
    bool sends = kind == Kind::Send;
    return {{sends, other, purpose, {behind(sends ? source : result), bytes}}};
  }
  inbox.resize(bytes * size);
  auto bytesFrom = [&](int sender) {
    return kind != Kind::Broadcast || sender == other ? bytes : 0;
  };
  std::vector<Message> all;
  for (int peer = 0; peer < size; ++peer) {
    std::byte *block = behind(sourceOf(*this).data) + (sendsBlocks(kind) ? peer * bytes : 0);
    all.push_back({true, peer, purpose, {block, bytesFrom(rank)}});
    all.push_back({false, peer, purpose, {inbox.data() + peer * bytes, bytesFrom(peer)}});
  }
  return all;
}

void Operation::finish(std::span<const std::byte> inbox) const {
  if (isTransfer() || !resultOf(*this).writes)
    return;
  if (reduces(kind))
    return kTypes.at(type).reduce(*this, inbox.data());
  if (kind == Kind::Broadcast)
    inbox = inbox.subspan(other * blockBytes(*this), blockBytes(*this));
  std::ranges::copy(inbox, behind(result));
}

} // namespace hp::emulator
