#include "runtime/memory/Allocator.h"

#include "runtime/Error.h"
#include "runtime/memory/Pages.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <set>

namespace hp {
namespace {

/// malloc serves smaller blocks well, and leaving them out keeps the pool's list short.
constexpr size_t kSmallestPooled = 16 << 10;

thread_local Offer *currentOffer = nullptr;

} // namespace

/// First fit in one reserved range. An op frees its temporaries before the next one runs, so all
/// ops reuse the same pages, and the pool grows no larger than the hungriest of them needs.
class Pool {
public:
  Pool() {
    try {
      pages.emplace(physicalMemoryBytes());
    } catch (const Error &) {
      // The address space is limited, so malloc has to serve.
      pages.reset();
    }
  }

  /// Null if there is no room.
  void *allocate(size_t bytes) {
    if (!pages || bytes > pages->size())
      return nullptr;
    bytes = (bytes + c10::gAlignment - 1) / c10::gAlignment * c10::gAlignment;
    std::scoped_lock lock(mutex);
    std::byte *start = pages->data();
    auto next = live.begin();
    for (; next != live.end() && static_cast<size_t>(next->data() - start) < bytes; ++next)
      start = next->data() + next->size();
    if (start - pages->data() + bytes > pages->size())
      return nullptr;
    live.emplace(next, start, bytes);
    return start;
  }

  /// False if `data` is not the pool's.
  bool release(const void *data) {
    if (!pages || !pages->contains(data))
      return false;
    std::scoped_lock lock(mutex);
    std::erase_if(live, [&](std::span<std::byte> block) { return block.data() == data; });
    return true;
  }

private:
  std::optional<Pages> pages;
  std::mutex mutex;
  /// In the order of their addresses.
  std::vector<std::span<std::byte>> live;
};

class KernelAllocator final : public c10::Allocator {
public:
  /// Never destroyed: tensors in static variables may be freed after main returns.
  static KernelAllocator &instance() {
    static KernelAllocator *const installed = [] {
      auto *allocator = new KernelAllocator;
      c10::SetCPUAllocator(allocator, /*priority=*/1);
      return allocator;
    }();
    return *installed;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Offer *offer = currentOffer && currentOffer->open ? currentOffer : nullptr;
    void *data = offer ? offer->take(bytes) : nullptr;
    if (!data && bytes >= kSmallestPooled && scopes.load(std::memory_order_relaxed) > 0)
      data = pool.allocate(bytes);
    if (!data)
      data = c10::alloc_cpu(bytes);
    if (offer)
      offer->record(data, bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  /// oneDNN allocates through the raw interface, which has one deleter for all memory.
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void *to, const void *from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  /// Notes a block that outlived its Offer, so that it never reaches free().
  void strand(const void *data) {
    std::scoped_lock lock(strandedMutex);
    stranded.insert(data);
    anyStranded = true;
  }

  std::atomic<int> scopes = 0;

private:
  static void release(void *data) {
    KernelAllocator &self = instance();
    if ((currentOffer && currentOffer->takeBack(data)) || self.pool.release(data))
      return;
    if (self.anyStranded) {
      std::scoped_lock lock(self.strandedMutex);
      if (self.stranded.erase(data) != 0)
        return;
    }
    c10::free_cpu(data);
  }

  Pool pool;
  std::atomic<bool> anyStranded = false;
  std::mutex strandedMutex;
  std::set<const void *> stranded;
};

PoolScope::PoolScope() { ++KernelAllocator::instance().scopes; }
PoolScope::~PoolScope() { --KernelAllocator::instance().scopes; }

Offer::Offer(std::span<OfferedBlock> blocks) : blocks(blocks) { currentOffer = this; }

Offer::~Offer() {
  currentOffer = nullptr;
  for (const OfferedBlock &block : blocks)
    if (block.taken)
      KernelAllocator::instance().strand(block.data);
}

int Offer::turnOf(const void *data, size_t bytes) const {
  int turn = 0, found = OfferedBlock::kNever;
  for (const Allocation &allocation : allocations) {
    if (allocation.bytes != bytes)
      continue;
    if (allocation.data == data)
      found = turn;
    ++turn;
  }
  return found;
}

bool Offer::isOutstanding() const { return std::ranges::any_of(blocks, &OfferedBlock::taken); }

void *Offer::take(size_t bytes) {
  auto turn = std::ranges::count(allocations, bytes, &Allocation::bytes);
  for (OfferedBlock &block : blocks)
    if (block.data && block.bytes == bytes && block.turn == turn && !block.taken) {
      block.taken = true;
      return block.data;
    }
  return nullptr;
}

void Offer::record(void *data, size_t bytes) {
  if (std::ranges::count(blocks, bytes, &OfferedBlock::bytes) != 0)
    allocations.push_back({data, bytes});
}

bool Offer::takeBack(const void *data) {
  for (OfferedBlock &block : blocks)
    if (block.taken && block.data == data) {
      block.taken = false;
      return true;
    }
  return false;
}

} // namespace hp
