#include "passes/fusion/formulas/Random.h"

#include "kernels/Philox.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace hp::formulas {

/// The words of a counter. Each lies in the low half of an i64, whose high half means nothing:
/// vector units multiply such halves into a whole at once.
static std::array<Term, 4> wordsOf(Term seed, Term step, uint32_t op, Term group) {
  using namespace kernels;
  std::array<Term, 4> counter = {group, shiftedInZeros(group, 32), step, step.like(op)};
  std::array<Term, 2> key = {seed, shiftedInZeros(seed, 32)};
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const Term first = (counter[0] & 0xFFFFFFFF) * kPhiloxMultipliers[0];
    const Term second = (counter[2] & 0xFFFFFFFF) * kPhiloxMultipliers[1];
    counter = {shiftedInZeros(second, 32) ^ (counter[1] ^ key[0]), second,
               shiftedInZeros(first, 32) ^ (counter[3] ^ key[1]), first};
    key = {key[0] + kPhiloxKeyIncrements[0], key[1] + kPhiloxKeyIncrements[1]};
  }
  for (Term &word : counter)
    word = word.to(seed.site->builder.getI32Type());
  return counter;
}

static Term wordAt(Term seed, Term step, uint32_t op, Term index) {
  const auto [a, b, c, d] = wordsOf(seed, step, op, shiftedInZeros(index, 2));
  const Term isOdd = (index & 1) != 0;
  return where((index & 2) != 0, where(isOdd, d, c), where(isOdd, b, a));
}

/// A vector whose lane i is lane `source(i)` of `a` and `b`, laid end to end.
static Term shuffled(const Site &site, Term a, Term b, function_ref<int64_t(int64_t)> source) {
  const auto mask = llvm::map_to_vector(llvm::seq(site.lanes), source);
  return {site, site.builder.create<vector::ShuffleOp>(site.location, a.value, b.value, mask)};
}

/// The same for indices that count up from a multiple of 4, where four lanes share a counter.
static Term consecutiveWords(Term seed, Term step, uint32_t op, Term index) {
  const Site &site = *index.site;
  const int64_t groups = site.lanes / 4;
  const Site quarter{site.builder, site.location, groups};
  const Site half{site.builder, site.location, 2 * groups};
  auto first = [&](Term x) { return shuffled(quarter, x, x, [](int64_t) { return 0; }); };
  const Term starts = shuffled(quarter, index, index, [](int64_t i) { return 4 * i; });
  const auto [a, b, c, d] = wordsOf(first(seed), first(step), op, shiftedInZeros(starts, 2));
  auto joined = [&](Term x, Term y) { return shuffled(half, x, y, [](int64_t i) { return i; }); };
  const Term low = joined(a, b), high = joined(c, d);
  return shuffled(site, low, high, [&](int64_t i) { return i % 4 * groups + i / 4; });
}

static Term quickestWordAt(Term seed, Term step, uint32_t op, Term index) {
  const Site &site = *index.site;
  if (site.lanes == 0 || site.lanes % 4 != 0)
    return wordAt(seed, step, op, index);
  OpBuilder &builder = site.builder;
  const Term lane = index.emit<arith::ConstantOp>(
      builder.getI64VectorAttr(llvm::to_vector(llvm::seq(site.lanes))));
  const Term start = shuffled(site, index, index, [](int64_t) { return 0; }) & -4;
  const Term follows = index == start + lane;
  const Term allFollow = index.emit<vector::ReductionOp>(vector::CombiningKind::AND, follows.value);
  auto choice = builder.create<scf::IfOp>(site.location, site.typeOf(builder.getI32Type()),
                                          allFollow.value, /*withElseRegion=*/true);
  const OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToStart(choice.thenBlock());
  builder.create<scf::YieldOp>(site.location, consecutiveWords(seed, step, op, index).value);
  builder.setInsertionPointToStart(choice.elseBlock());
  builder.create<scf::YieldOp>(site.location, wordAt(seed, step, op, index).value);
  return {site, choice.getResult(0)};
}

Term randomAt(Term seed, Term step, uint32_t op, Term index) {
  return shiftedInZeros(quickestWordAt(seed, step, op, index), 8).toFloat() * 0x1p-24;
}

} // namespace hp::formulas
