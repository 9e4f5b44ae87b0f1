// The memory in which forked ranks show their launcher what they wait in.

#pragma once

#include "runtime/comm/Waiting.h"

#include <span>

namespace hp {

class WaitBoard {
public:
  /// Processes that are forked later share it.
  explicit WaitBoard(int64_t ranks);
  WaitBoard(const WaitBoard &) = delete;
  WaitBoard &operator=(const WaitBoard &) = delete;
  ~WaitBoard();

  WaitRecord &operator[](int64_t rank) const { return records[rank]; }

private:
  std::span<WaitRecord> records;
};

} // namespace hp
