#include "runtime/executor/PlacedCall.h"

#include "kernels/Product.h"

#include <algorithm>

namespace hp {
namespace {

bool overlapsAny(const at::Tensor &tensor, const std::vector<at::Tensor> &others) {
  return std::ranges::any_of(
      others, [&](const at::Tensor &other) { return other.defined() && overlap(tensor, other); });
}

/// Whether it is mm, or an addmm of tensors that scales nothing.
bool isPlainProduct(const plan::CallT &table) {
  return (table.target == "aten.mm.default" || table.target == "aten.addmm.default") &&
         std::ranges::all_of(table.arguments, [](const auto &argument) {
           if (argument->name != "alpha" && argument->name != "beta")
             return argument->value.AsTensorArgument() != nullptr;
           const auto *factor = argument->value.AsIntArgument();
           return factor && factor->value == 1;
         });
}

} // namespace

PlacedCall::PlacedCall(const plan::CallT &table, const Values &values) : call(table, values) {
  for (int32_t result : table.results) {
    const at::Tensor &target = targets.emplace_back(result < 0 ? at::Tensor() : values[result]);
    outs.push_back(target.defined() ? target.alias() : target);
    size_t bytes = target.defined() ? target.nbytes() : 0;
    hasWork = hasWork || bytes != 0;
    // The first guess is that it allocates its results first, and in order.
    auto turn = std::ranges::count(blocks, bytes, &OfferedBlock::bytes);
    blocks.push_back({.bytes = bytes, .turn = static_cast<int>(turn)});
  }
  isCast = table.target == "aten._to_copy.default" && targets.size() == 1 && hasWork &&
           call.operands().size() == 1 && call.operands()[0].sizes() == targets[0].sizes();
  isProduct = isPlainProduct(table) && targets.size() == 1 && hasWork;
  if (!call.bindOut(outs))
    outs.clear();
}

int PlacedCall::run() {
  if (!hasWork)
    return 0;
  if (isCast) {
    targets[0].copy_(call.operands()[0]);
    return 0;
  }
  const std::vector<at::Tensor> &operands = call.operands();
  if (isProduct && kernels::tryOwnProduct(operands.size() == 3 ? operands[0] : at::Tensor(),
                                          operands.end()[-2], operands.back(), targets[0]))
    return 0;
  return outs.empty() ? runFunctional() : runOut();
}

int PlacedCall::runOut() {
  call.runOut();
  for (size_t i = 0; i < outs.size(); ++i)
    if (!isInPlace(outs[i], i))
      // This kernel insists on its own layout. The functional op needs one copy less for that.
      return settle(std::exchange(outs, {}));
  return 0;
}

/// In each run, because frames move.
void PlacedCall::locateBlocks() {
  for (size_t i = 0; i < blocks.size(); ++i) {
    const at::Tensor &target = targets[i];
    // An op that allocates believes that it may write before it has read its operands.
    bool mayOffer = target.defined() && target.is_cpu() && target.is_non_overlapping_and_dense() &&
                    !overlapsAny(target, call.operands());
    blocks[i].data = mayOffer ? target.data_ptr() : nullptr;
    blocks[i].bytes = mayOffer ? target.nbytes() : 0;
  }
}

int PlacedCall::runFunctional() {
  locateBlocks();
  Offer offer(blocks);
  std::vector<at::Tensor> results = call.run();
  offer.close();
  for (size_t i = 0; i < results.size(); ++i) {
    if (blocks[i].bytes == 0 || isInPlace(results[i], i))
      continue;
    blocks[i].turn = haveSameLayout(results[i], targets[i])
                         ? offer.turnOf(results[i].const_data_ptr(), blocks[i].bytes)
                         : OfferedBlock::kNever;
  }
  int copies = settle(std::move(results));
  if (offer.isOutstanding())
    call.fail("it kept memory that it had allocated for a result, and the plan will reuse that");
  return copies;
}

bool PlacedCall::isInPlace(const at::Tensor &result, size_t index) const {
  const at::Tensor &target = targets[index];
  if (!target.defined())
    return true;
  call.checkResult(result, target.scalar_type(), target.sizes());
  return target.numel() == 0 ||
         (result.const_data_ptr() == target.const_data_ptr() && haveSameLayout(result, target) &&
          !result.is_conj() && !result.is_neg());
}

int PlacedCall::settle(std::vector<at::Tensor> results) const {
  // First move aside whatever a copy would overwrite.
  for (size_t i = 0; i < results.size(); ++i) {
    if (isInPlace(results[i], i))
      results[i].reset();
    else if (overlapsAny(results[i], targets))
      results[i] = results[i].clone();
  }
  int copies = 0;
  for (size_t i = 0; i < results.size(); ++i)
    if (results[i].defined()) {
      targets[i].copy_(results[i]);
      ++copies;
    }
  return copies;
}

} // namespace hp
