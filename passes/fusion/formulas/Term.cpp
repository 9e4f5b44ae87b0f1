#include "passes/fusion/formulas/Term.h"

#include "ir/dialect/Attributes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace hp::formulas {

Type Site::typeOf(Type scalar) const { return lanes ? VectorType::get(lanes, scalar) : scalar; }

Term Site::constant(TypedAttr scalar) const {
  TypedAttr value = scalar;
  if (lanes)
    value = DenseElementsAttr::get(VectorType::get(lanes, scalar.getType()), Attribute(scalar));
  return {*this, builder.create<arith::ConstantOp>(location, value)};
}

Type Term::scalarType() const { return getElementTypeOrSelf(value.getType()); }

Term Term::like(double number) const {
  const Type type = scalarType();
  if (isFloat())
    return site->constant(FloatAttr::get(type, number));
  const APInt bits(64, int64_t(number), /*isSigned=*/true);
  return site->constant(IntegerAttr::get(type, bits.trunc(type.getIntOrFloatBitWidth())));
}

Term Term::to(Type scalar) const {
  const Type own = scalarType(), type = site->typeOf(scalar);
  if (own == scalar)
    return *this;
  if (scalar.isInteger(1))
    return *this != 0;
  assert(!isFloat() && "ATen leaves the integer of a NaN or a huge float to the processor");
  if (scalar.isF32())
    return own.isInteger(1) ? emit<arith::UIToFPOp>(type, value)
                            : emit<arith::SIToFPOp>(type, value);
  if (own.isInteger(1))
    return emit<arith::ExtUIOp>(type, value);
  if (own.getIntOrFloatBitWidth() < scalar.getIntOrFloatBitWidth())
    return emit<arith::ExtSIOp>(type, value);
  return emit<arith::TruncIOp>(type, value);
}

Term Term::reinterpreted() const {
  const Type other = isFloat() ? Type(site->builder.getI32Type()) : site->builder.getF32Type();
  return emit<arith::BitcastOp>(site->typeOf(other), value);
}

template <class OnFloats, class OnIntegers>
static Term either(Term a, Term b) {
  return a.isFloat() ? a.emit<OnFloats>(a.value, b.value) : a.emit<OnIntegers>(a.value, b.value);
}

Term operator+(Term a, Term b) { return either<arith::AddFOp, arith::AddIOp>(a, b); }
Term operator-(Term a, Term b) { return either<arith::SubFOp, arith::SubIOp>(a, b); }
Term operator*(Term a, Term b) { return either<arith::MulFOp, arith::MulIOp>(a, b); }
Term operator/(Term a, Term b) { return a.emit<arith::DivFOp>(a.value, b.value); }
Term operator&(Term a, Term b) { return a.emit<arith::AndIOp>(a.value, b.value); }
Term operator|(Term a, Term b) { return a.emit<arith::OrIOp>(a.value, b.value); }
Term operator^(Term a, Term b) { return a.emit<arith::XOrIOp>(a.value, b.value); }
Term operator<<(Term a, Term b) { return a.emit<arith::ShLIOp>(a.value, b.value); }
Term operator>>(Term a, Term b) { return a.emit<arith::ShRSIOp>(a.value, b.value); }
Term operator-(Term x) { return x.isFloat() ? x.emit<arith::NegFOp>(x.value) : 0 - x; }
Term operator~(Term x) { return x ^ -1; }

using OfFloats = arith::CmpFPredicate;
using OfIntegers = arith::CmpIPredicate;

static Term compare(Term a, Term b, OfFloats ofFloats, OfIntegers ofIntegers) {
  if (a.isFloat())
    return a.emit<arith::CmpFOp>(ofFloats, a.value, b.value);
  // As a signed number, true is -1.
  if (a.scalarType().isInteger(1))
    std::swap(a, b);
  return a.emit<arith::CmpIOp>(ofIntegers, a.value, b.value);
}

Term operator<(Term a, Term b) { return compare(a, b, OfFloats::OLT, OfIntegers::slt); }
Term operator<=(Term a, Term b) { return compare(a, b, OfFloats::OLE, OfIntegers::sle); }
Term operator>(Term a, Term b) { return compare(a, b, OfFloats::OGT, OfIntegers::sgt); }
Term operator>=(Term a, Term b) { return compare(a, b, OfFloats::OGE, OfIntegers::sge); }
Term operator==(Term a, Term b) { return compare(a, b, OfFloats::OEQ, OfIntegers::eq); }
Term operator!=(Term a, Term b) { return compare(a, b, OfFloats::UNE, OfIntegers::ne); }
Term isNan(Term x) { return compare(x, x, OfFloats::UNO, OfIntegers::ne); }

Term shiftedInZeros(Term x, int bits) {
  return x.emit<arith::ShRUIOp>(x.value, x.like(bits).value);
}

Term where(Term condition, Term a, Term b) {
  return a.emit<arith::SelectOp>(condition.value, a.value, b.value);
}

Term abs(Term x) { return x.isFloat() ? x.emit<math::AbsFOp>(x.value) : maximum(-x, x); }
Term sqrt(Term x) { return x.emit<math::SqrtOp>(x.value); }

Term copysign(Term magnitude, Term sign) {
  return sign.emit<math::CopySignOp>(magnitude.value, sign.value);
}

Term fma(Term a, Term b, Term c) {
  return a.isFloat() ? a.emit<math::FmaOp>(a.value, b.value, c.value) : a * b + c;
}

Term maximum(Term a, Term b) { return where(isNan(a), a, where(a > b, a, b)); }
Term minimum(Term a, Term b) { return where(isNan(a), a, where(a < b, a, b)); }

Term roundedTo(Type element, Term x) {
  if (!element.isBF16())
    return x;
  OpBuilder &builder = x.site->builder;
  // A GPU has an instruction for it.
  auto module = builder.getBlock()->getParent()->getParentOfType<ModuleOp>();
  if (module && module->getAttr(attr::kTarget) == builder.getStringAttr("cuda")) {
    const Term narrow = x.emit<arith::TruncFOp>(x.site->typeOf(element), x.value);
    const Term half = x.emit<arith::BitcastOp>(x.site->typeOf(builder.getI16Type()), narrow.value);
    const Term whole = x.emit<arith::ExtUIOp>(x.site->typeOf(builder.getI32Type()), half.value);
    return (whole << 16).reinterpreted();
  }
  const Term bits = x.reinterpreted();
  const Term rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
  return where(isNan(x), x.like(kNan), rounded.reinterpreted());
}

} // namespace hp::formulas
