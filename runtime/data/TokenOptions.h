// What flags say about token files, where neither the files nor the plan tell.

#pragma once

#include <cstdint>
#include <optional>

namespace hp {

enum class TokenWidth : uint8_t { UInt16, UInt32 };
/// A row's labels are its own tokens, each one's successor, or the row that follows.
enum class LabelKind : uint8_t { Same, Next, Continuation };

struct TokenOptions {
  /// Of files without a header.
  std::optional<TokenWidth> width;
  /// Overrides the plan.
  std::optional<LabelKind> labels;
};

} // namespace hp
