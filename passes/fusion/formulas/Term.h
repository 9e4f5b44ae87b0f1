// A value in a register, with operators, so that a formula reads like its mathematics.

#pragma once

#include "mlir/IR/Builders.h"

#include <limits>

namespace hp::formulas {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

class Term;

/// Where code is emitted, and how wide it is. With 0 lanes, values are scalars.
struct Site {
  mlir::OpBuilder &builder;
  mlir::Location location;
  int64_t lanes;

  mlir::Type typeOf(mlir::Type scalar) const;
  Term constant(mlir::TypedAttr scalar) const;
};

/// A float, a signed integer or a bool. A number in C++ takes the type of the term beside it.
class Term {
public:
  /// An argument that is `none`.
  Term() = default;
  Term(const Site &site, mlir::Value value) : site(&site), value(value) {}

  explicit operator bool() const { return bool(value); }
  mlir::Type scalarType() const;
  bool isFloat() const { return scalarType().isF32(); }
  Term like(double number) const;
  /// As C++ converts. A float cannot become an integer.
  Term to(mlir::Type scalar) const;
  Term toFloat() const { return to(site->builder.getF32Type()); }
  /// The same bits: an f32 as an i32, or the reverse.
  Term reinterpreted() const;

  template <class Op, class... Arguments>
  Term emit(Arguments... arguments) const {
    return {*site, site->builder.create<Op>(site->location, arguments...)};
  }

  const Site *site = nullptr;
  mlir::Value value;
};

// Comparisons are those of IEEE 754, and >> keeps the sign.
#define HP_TERM_OPERATOR(OP)                                                                       \
  Term operator OP(Term a, Term b);                                                                \
  inline Term operator OP(Term a, double b) { return a OP a.like(b); }                             \
  inline Term operator OP(double a, Term b) { return b.like(a) OP b; }
HP_TERM_OPERATOR(+)
HP_TERM_OPERATOR(-)
HP_TERM_OPERATOR(*)
HP_TERM_OPERATOR(/)
HP_TERM_OPERATOR(&)
HP_TERM_OPERATOR(|)
HP_TERM_OPERATOR(^)
HP_TERM_OPERATOR(<<)
HP_TERM_OPERATOR(>>)
HP_TERM_OPERATOR(<)
HP_TERM_OPERATOR(<=)
HP_TERM_OPERATOR(>)
HP_TERM_OPERATOR(>=)
HP_TERM_OPERATOR(==)
HP_TERM_OPERATOR(!=)
#undef HP_TERM_OPERATOR

Term operator-(Term x);
Term operator~(Term x);
Term shiftedInZeros(Term x, int bits);
Term where(Term condition, Term a, Term b);
Term isNan(Term x);
Term abs(Term x);
Term sqrt(Term x);
Term copysign(Term magnitude, Term sign);
Term fma(Term a, Term b, Term c);
/// NaN if either is, and `b` if they are equal.
Term maximum(Term a, Term b);
Term minimum(Term a, Term b);
/// To nearest even, if `element` is bfloat16.
Term roundedTo(mlir::Type element, Term x);

} // namespace hp::formulas
