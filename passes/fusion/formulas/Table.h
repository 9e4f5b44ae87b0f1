// The table of formulas.

#pragma once

#include "passes/fusion/formulas/Formulas.h"
#include "passes/fusion/formulas/Term.h"

namespace hp::formulas {

/// A call's arguments, in the order of its row's parameters.
struct Arguments {
  Term operator[](size_t position) const { return terms[position]; }

  const Formula &formula;
  llvm::SmallVector<Term> terms;
};

/// The type that the arguments are promoted to, and what it may be.
enum class Domain : uint8_t {
  /// The result's, whatever it is. The formula gives one of its arguments, so nothing is rounded.
  Choice,
  /// The result's: a float, a float or an integer, or an integer or a bool.
  Real,
  Number,
  Bits,
  /// The common type of the arguments.
  Comparison,
  /// Bool.
  Logic,
};

struct Row {
  /// Without "aten." and ".default", and separated by spaces.
  llvm::StringLiteral targets;
  /// Names in the schema. A parameter takes a tensor or a number, and converts it to the promoted
  /// type. A mark before the name changes that:
  ///
  ///   ?  a mask, which stays a bool
  ///   -  it may be `none`
  ///   *  a number is not rounded to bfloat16
  ///   +  a number is rounded to bfloat16 on CPUs, but not on CUDA
  ///   !  a number must need no rounding to bfloat16
  ///   @  a number, which `applies` and the formula read themselves, or a string
  ///
  /// "name=1" gives a default.
  llvm::StringLiteral parameters;
  Domain domain;
  Term (*emit)(const Arguments &);
  /// What else a call must meet, if anything.
  bool (*applies)(const Formula &) = nullptr;
};

/// Null if the target has none.
const Row *rowOf(llvm::StringRef target);

} // namespace hp::formulas
