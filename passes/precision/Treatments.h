// What each op makes of a narrow type. Plain C++.

#pragma once

#include <cstdint>
#include <string_view>

namespace hp {

struct Treatment {
  enum class Kind : uint8_t {
    /// It runs in float32, as it was traced. So does every op that the table does not know.
    Wide,
    /// A product or a fused kernel: it takes narrow operands, and sums in float32 inside.
    Product,
    /// Arithmetic that can run in either type, and rounds its results to that.
    Rounding,
    /// It only moves or picks elements, so widening its operands would gain nothing.
    Exact,
  };

  /// `target` is as in "aten.add.Tensor". All overloads of an op are treated alike.
  static const Treatment &of(std::string_view target);

  /// Whether a product needs that argument, or yields that result, in float32 all the same.
  bool keepsArgument(std::string_view name) const;
  bool keepsResult(size_t position) const;

  Kind kind = Kind::Wide;
  /// Names, separated by spaces.
  std::string_view keptArguments = {};
  /// A letter for each result: w for wide, n for narrow.
  std::string_view results = {};
  /// The argument that a product adds to its sums, as a mask is added.
  std::string_view addend = {};
};

} // namespace hp
