// Where the memory that libtorch's CPU kernels ask for comes from.
//
// Many ops have no kernel that writes into a given tensor. They allocate their results, so an Offer
// hands them the planned memory instead. Their temporaries come from a pool that keeps its pages.

#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace hp {

/// While one exists, large tensors come from the pool. The first one installs our allocator, which
/// at other times passes everything on to the system's.
class PoolScope {
public:
  PoolScope();
  PoolScope(const PoolScope &) = delete;
  PoolScope &operator=(const PoolScope &) = delete;
  ~PoolScope();
};

/// Planned memory for one result of an op.
struct OfferedBlock {
  static constexpr int kNever = -1;

  void *data = nullptr;
  size_t bytes = 0;
  /// Which of the op's allocations of exactly `bytes` gets it, counting from 0.
  int turn = 0;
  /// Whether a tensor holds it now.
  bool taken = false;
};

/// Gives `blocks` to the allocations that this thread makes until `close`. Needs a PoolScope.
class Offer {
public:
  explicit Offer(std::span<OfferedBlock> blocks);
  Offer(const Offer &) = delete;
  Offer &operator=(const Offer &) = delete;
  ~Offer();

  void close() { open = false; }
  /// The turn of the latest allocation of `bytes` that gave `data`; kNever if there was none.
  int turnOf(const void *data, size_t bytes) const;
  /// Whether any block is still held. Its tensor must die on this thread, before the Offer does.
  bool isOutstanding() const;

private:
  friend class KernelAllocator;
  struct Allocation {
    void *data;
    size_t bytes;
  };

  /// Null if no block is meant for the next allocation of `bytes`.
  void *take(size_t bytes);
  void record(void *data, size_t bytes);
  bool takeBack(const void *data);

  std::span<OfferedBlock> blocks;
  /// Those that had the size of a block.
  std::vector<Allocation> allocations;
  bool open = true;
};

} // namespace hp
