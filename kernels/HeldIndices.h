// Which indices of a divided dimension a rank holds.

#pragma once

#include "kernels/Operands.h"

#include <ATen/ops/searchsorted.h>

#include <functional>
#include <span>

namespace hp::kernels {

class HeldIndices {
public:
  static constexpr int64_t kElsewhere = -1;

  /// Checks that the operand lists `count` rising indices below `end`.
  HeldIndices(const OperandCheck &check, const char *name, const at::Tensor &operand, int64_t count,
              int64_t end = std::numeric_limits<int64_t>::max())
      : dense(operand.contiguous()) {
    check.is(name, operand, {count}, at::kLong);
    if (count == 0)
      return;
    if (!dense.is_cpu()) {
      at::Tensor valid = dense.ge(0).logical_and_(dense.lt(end));
      valid.slice(0, 1).logical_and_(dense.slice(0, 1).gt(dense.slice(0, 0, -1)));
      check.holdsOnDevice(valid, "'", name, "' must rise, from 0 at least to below ", end);
      return;
    }
    indices = {dense.const_data_ptr<int64_t>(), static_cast<size_t>(count)};
    auto fall = std::ranges::adjacent_find(indices, std::greater_equal());
    TORCH_CHECK(fall == indices.end(), check.op, ": '", name, "' must rise, but has ", fall[1],
                " after ", fall[0]);
    TORCH_CHECK(indices.front() >= 0, check.op, ": '", name, "' holds ", indices.front(),
                ", which is negative");
    TORCH_CHECK(indices.back() < end, check.op, ": '", name, "' holds ", indices.back(),
                ", which is not below ", end);
  }

  const at::Tensor &tensor() const { return dense; }

  /// Where the rank holds each global index, or kElsewhere, in row-major order. `skipped` counts as
  /// held elsewhere.
  at::Tensor findAll(const at::Tensor &global, int64_t skipped = kElsewhere) const {
    at::Tensor local = dense.new_empty(global.sizes()).copy_(global).view(global.numel());
    if (dense.numel() == 0)
      return local.fill_(kElsewhere);
    if (!dense.is_cpu()) {
      at::Tensor found = at::searchsorted(dense, local).clamp_max_(dense.numel() - 1);
      at::Tensor missing = dense.index_select(0, found).ne(local).logical_or_(local.eq(skipped));
      return found.masked_fill_(missing, kElsewhere);
    }
    for (int64_t &index : std::span(local.mutable_data_ptr<int64_t>(), local.numel()))
      index = index == skipped ? kElsewhere : find(index);
    return local;
  }

private:
  int64_t find(int64_t index) const {
    if (index < indices.front() || index > indices.back())
      return kElsewhere;
    if (indices.back() - indices.front() + 1 == std::ssize(indices))
      return index - indices.front();
    auto found = std::ranges::lower_bound(indices, index);
    return *found == index ? found - indices.begin() : kElsewhere;
  }

  at::Tensor dense;
  /// Only on the CPU.
  std::span<const int64_t> indices;
};

} // namespace hp::kernels
