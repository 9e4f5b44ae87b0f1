#include "passes/memory/Strides.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace hp {

Order rowMajorOrder(size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Strided Strided::dense(const Shape &shape, const Order &order) {
  Strided dense{shape, Shape(shape.size())};
  int64_t stride = 1;
  for (int64_t dim : std::views::reverse(order)) {
    dense.strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return dense;
}

bool Strided::matches(const Strided &other) const {
  if (shape != other.shape)
    return false;
  for (size_t dim = 0; dim < shape.size(); ++dim)
    if (shape[dim] > 1 && strides[dim] != other.strides[dim])
      return false;
  return true;
}

bool Strided::isRowMajor() const { return matches(dense(shape, rowMajorOrder(shape.size()))); }

bool Strided::isBroadcast() const {
  for (size_t dim = 0; dim < shape.size(); ++dim)
    if (shape[dim] > 1 && strides[dim] == 0)
      return true;
  return false;
}

Order Strided::order() const {
  Order order = rowMajorOrder(shape.size()), moving = order;
  std::erase_if(moving, [&](int64_t dim) { return shape[dim] <= 1; });
  std::ranges::stable_sort(moving, std::greater(), [&](int64_t dim) { return strides[dim]; });
  auto next = moving.begin();
  for (int64_t &dim : order)
    if (shape[dim] > 1)
      dim = *next++;
  return order;
}

std::optional<Strided> Strided::reshaped(const Shape &to) const {
  Strided view = dense(to, rowMajorOrder(to.size()));
  if (std::ranges::count(to, 0) > 0)
    return view;
  // Stretches of equally spaced elements, the innermost last. No new dimension may span two.
  struct Stretch {
    int64_t size, stride;
  };
  std::vector<Stretch> stretches;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1)
      continue;
    if (!stretches.empty() && stretches.back().stride == shape[dim] * strides[dim])
      stretches.back() = {stretches.back().size * shape[dim], strides[dim]};
    else
      stretches.push_back({shape[dim], strides[dim]});
  }
  for (size_t dim = to.size(); dim-- > 0;) {
    if (to[dim] == 1)
      continue;
    if (stretches.empty() || stretches.back().size % to[dim] != 0)
      return std::nullopt;
    Stretch &inner = stretches.back();
    view.strides[dim] = inner.stride;
    inner = {inner.size / to[dim], inner.stride * to[dim]};
    if (inner.size == 1)
      stretches.pop_back();
  }
  return stretches.empty() ? std::optional(view) : std::nullopt;
}

} // namespace hp
