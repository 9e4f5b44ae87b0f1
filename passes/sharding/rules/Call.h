// An ATen call as sharding rules see it: names, shapes and constants, without MLIR.

#pragma once

#include "ir/placement/Placement.h"

namespace hp::rules {

enum class ElementKind : uint8_t { Bool, Integer, Float, Complex };

struct TensorInfo {
  /// Global.
  Shape shape;
  ElementKind kind = ElementKind::Float;
};

/// An index into the call's operands.
struct Operand {
  size_t index = 0;
};

/// None, and anything that rules never read (a dtype), is std::monostate.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, int64_t, double, std::string, Operand, List> value;
};

struct Call {
  /// "aten.sum.dim_IntList"
  std::string target;
  /// By their names in the op's schema.
  std::map<std::string, Argument, std::less<>> arguments;
  std::vector<TensorInfo> operands, results;
};

} // namespace hp::rules
