// What one step of a redistribution is allowed to do, and what it costs.

#include "ir/placement/Redistribution.h"

#include <algorithm>
#include <array>
#include <limits>

namespace hp {
namespace {

/// Costs of absurd sizes stay absurd, where a wrapped product could look cheap.
int64_t saturatingProduct(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? std::numeric_limits<int64_t>::max() : product;
}

bool fits(StepKind kind, const AxisState &from, const AxisState &to) {
  using std::holds_alternative;
  switch (kind) {
  case StepKind::Slice:
    return holds_alternative<Replicated>(from) && holds_alternative<Split>(to);
  case StepKind::MakePartial:
    return !holds_alternative<Partial>(from) && holds_alternative<Partial>(to);
  case StepKind::AllGather:
    return holds_alternative<Split>(from) && holds_alternative<Replicated>(to);
  case StepKind::AllToAll:
    return holds_alternative<Split>(from) && holds_alternative<Split>(to);
  case StepKind::ReduceScatter:
    return holds_alternative<Partial>(from) && holds_alternative<Split>(to);
  case StepKind::AllReduce:
    return holds_alternative<Partial>(from) && holds_alternative<Replicated>(to);
  }
  return false;
}

/// The size that `placement` gives to `axis`, or 1.
int64_t sizeIn(const Placement &placement, std::string_view axis) {
  for (const std::vector<Axis> &axes : {placement.splitAxes(), placement.partialAxes()})
    if (auto found = std::ranges::find(axes, axis, &Axis::name); found != axes.end())
      return found->size;
  return 1;
}

/// Whether a local tensor that is whole along `axes` consists of their equal parts, end to end and
/// in their row-major order. It does if they are its most significant digits.
bool leadInOrder(const std::vector<Dimension> &dims, const std::vector<Axis> &axes) {
  auto next = axes.begin();
  for (const Dimension &dimension : dims) {
    if (next == axes.end())
      break;
    if (!dimension.uses(next->name)) {
      if (dimension.localSize() > 1)
        return false;
      continue;
    }
    if (dimension.segments().size() != 1 || !dimension.isEven())
      return false;
    for (const Piece &piece : dimension.segments().front().pieces) {
      if (next == axes.end())
        break;
      if (piece.isLocal())
        return false;
      if (piece.axis == next->name)
        ++next;
    }
  }
  return next == axes.end();
}

/// What one member of an all-to-all sends to another: its own part, divided again by a second copy
/// of the axes, which stands for the receiver.
struct Exchange {
  std::vector<Axis> receivers;
  std::vector<Dimension> dims;
  /// False if the two divisions do not nest. Some of `dims` are then too large.
  bool isExact = true;

  explicit Exchange(const Step &step) : dims(step.from.dims()) {
    for (const Axis &axis : step.axes) {
      receivers.push_back({axis.name + "'", axis.size});
      AxisState state = step.to.along(axis.name);
      const auto *split = std::get_if<Split>(&state);
      if (!split)
        continue;
      if (std::optional<Dimension> both = dims[split->dim].with(receivers.back(), split->stripes))
        dims[split->dim] = std::move(*both);
      else
        isExact = false;
    }
  }
};

} // namespace

std::string_view nameOf(StepKind kind) {
  constexpr std::array<std::string_view, 6> kNames = {"slice",      "make_partial",   "all_gather",
                                                      "all_to_all", "reduce_scatter", "all_reduce"};
  return kNames.at(static_cast<size_t>(kind));
}

bool communicates(StepKind kind) {
  return kind != StepKind::Slice && kind != StepKind::MakePartial;
}

std::optional<std::string> Step::check() const {
  auto problem = [&](const std::string &reason) {
    return std::string(nameOf(kind)) + " cannot turn " + from.str() + " into " + to.str() + ": " +
           reason;
  };
  if (from.shape() != to.shape())
    return problem("the shapes differ");
  if (axes.empty())
    return problem("it has no axes");
  Placement restOfFrom = from;
  Placement restOfTo = to;
  for (const Axis &axis : axes) {
    std::string name = "axis '" + axis.name + "'";
    if (std::ranges::count(axes, axis.name, &Axis::name) > 1)
      return problem(name + " is listed twice");
    if (!fits(kind, from.along(axis.name), to.along(axis.name)))
      return problem("it does not make that change along " + name);
    for (const Placement *placement : {&from, &to})
      if (int64_t size = sizeIn(*placement, axis.name); size != 1 && size != axis.size)
        return problem(name + " is listed with size " + std::to_string(axis.size));
    if (axis.runsInTime() && communicates(kind))
      return problem(name + " runs in time, so it cannot communicate");
    restOfFrom = restOfFrom.without(axis.name);
    restOfTo = restOfTo.without(axis.name);
  }
  if (!std::ranges::equal(restOfFrom.dims(), restOfTo.dims(), &Dimension::isEquivalentTo) ||
      restOfFrom.partialAxes() != restOfTo.partialAxes() ||
      restOfFrom.reduction() != restOfTo.reduction())
    return problem("they also differ along an axis that is not listed");
  return std::nullopt;
}

int64_t Step::groupSize() const {
  int64_t size = 1;
  for (const Axis &axis : axes)
    size *= axis.size;
  return size;
}

int64_t Step::blockElements() const {
  switch (kind) {
  case StepKind::Slice:
  case StepKind::MakePartial:
    return 0;
  case StepKind::AllGather:
  case StepKind::AllReduce:
    return from.localElements();
  case StepKind::ReduceScatter:
    return to.localElements();
  case StepKind::AllToAll:
    break;
  }
  Exchange exchange(*this);
  int64_t elements = 1;
  for (size_t dim = 0; dim < exchange.dims.size(); ++dim)
    elements *= std::min(exchange.dims[dim].localSize(), to.dims()[dim].localSize());
  return elements;
}

int64_t Step::sentElements() const {
  int64_t block = blockElements();
  if (kind == StepKind::AllReduce)
    return saturatingProduct(2, block - block / groupSize());
  return saturatingProduct(groupSize() - 1, block);
}

bool Step::isDirect() const {
  switch (kind) {
  case StepKind::Slice:
  case StepKind::MakePartial:
  case StepKind::AllReduce:
    return true;
  case StepKind::AllGather:
    return leadInOrder(from.dims(), axes);
  case StepKind::ReduceScatter:
    return leadInOrder(to.dims(), axes);
  case StepKind::AllToAll:
    break;
  }
  Exchange exchange(*this);
  return exchange.isExact && leadInOrder(exchange.dims, axes) &&
         leadInOrder(exchange.dims, exchange.receivers);
}

int64_t Step::scratchElements() const {
  if (isDirect())
    return 0;
  // A padded block for each member, and room for what arrives unless that is among them.
  int64_t blocks = groupSize();
  if (kind == StepKind::ReduceScatter)
    blocks += 1;
  if (kind == StepKind::AllToAll)
    blocks = saturatingProduct(2, blocks);
  return saturatingProduct(blocks, blockElements());
}

} // namespace hp
