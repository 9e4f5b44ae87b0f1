#include "runtime/plan/Schema.h"

#include "runtime/plan/Limits.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace hp::plan {
namespace {

template <typename Stored, typename Ours>
constexpr bool same(Stored stored, Ours ours) {
  return static_cast<int>(stored) == static_cast<int>(ours);
}

// The enumerations convert by their numbers.
static_assert(same(Reduction::Sum, hp::Reduction::Sum) &&
              same(Reduction::Average, hp::Reduction::Average) &&
              same(Reduction::Max, hp::Reduction::Max) && same(Reduction::Min, hp::Reduction::Min));
static_assert(same(StepKind::Slice, hp::StepKind::Slice) &&
              same(StepKind::MakePartial, hp::StepKind::MakePartial) &&
              same(StepKind::AllGather, hp::StepKind::AllGather) &&
              same(StepKind::AllToAll, hp::StepKind::AllToAll) &&
              same(StepKind::ReduceScatter, hp::StepKind::ReduceScatter) &&
              same(StepKind::AllReduce, hp::StepKind::AllReduce));

template <typename Table>
const Table &present(const std::unique_ptr<Table> &table) {
  if (!table)
    throw std::invalid_argument("a table of a placement is missing");
  return *table;
}

void refuseIf(const std::optional<std::string> &problem) {
  if (problem)
    throw std::invalid_argument(*problem);
}

void refuseAbove(int64_t most, size_t count, const char *whole, const char *parts) {
  if (std::cmp_greater(count, most))
    throw std::invalid_argument(std::string(whole) + " has " + std::to_string(count) + " " + parts +
                                ", but the most is " + std::to_string(most));
}

std::string axisName(const std::string &name) {
  refuseAbove(kMaxAxisNameBytes, name.size(), "the name of an axis", "bytes");
  return name;
}

size_t countPieces(const DimensionT &dimension) {
  size_t count = 0;
  for (const auto &segment : dimension.segments)
    count += std::max<size_t>(present(segment).pieces.size(), 1);
  return count;
}

} // namespace

std::unique_ptr<DimensionT> encode(const hp::Dimension &dimension) {
  auto table = std::make_unique<DimensionT>();
  for (const hp::Segment &segment : dimension.segments()) {
    SegmentT &stored = *table->segments.emplace_back(std::make_unique<SegmentT>());
    stored.size = segment.size;
    for (const hp::Piece &piece : segment.pieces) {
      PieceT &storedPiece = *stored.pieces.emplace_back(std::make_unique<PieceT>());
      storedPiece.axis = piece.axis;
      storedPiece.size = piece.size;
    }
  }
  return table;
}

std::unique_ptr<PlacementT> encode(const hp::Placement &placement) {
  auto table = std::make_unique<PlacementT>();
  for (const hp::Dimension &dimension : placement.dims())
    table->dims.push_back(encode(dimension));
  table->partial_axes = encode(placement.partialAxes());
  table->reduction = encode(placement.reduction());
  return table;
}

std::vector<std::unique_ptr<AxisT>> encode(const std::vector<hp::Axis> &axes) {
  std::vector<std::unique_ptr<AxisT>> tables;
  for (const hp::Axis &axis : axes) {
    AxisT &stored = *tables.emplace_back(std::make_unique<AxisT>());
    stored.name = axis.name;
    stored.size = axis.size;
  }
  return tables;
}

Reduction encode(hp::Reduction reduction) { return static_cast<Reduction>(reduction); }

StepKind encode(hp::StepKind kind) { return static_cast<StepKind>(kind); }

hp::Dimension decode(const DimensionT &dimension) {
  refuseAbove(kMaxPieces, countPieces(dimension), "a dimension", "pieces");
  std::vector<hp::Segment> segments;
  for (const auto &stored : dimension.segments) {
    hp::Segment &segment = segments.emplace_back();
    segment.size = present(stored).size;
    for (const auto &piece : stored->pieces)
      segment.pieces.push_back({axisName(present(piece).axis), piece->size});
  }
  refuseIf(hp::Dimension::check(segments));
  return hp::Dimension(std::move(segments));
}

hp::Placement decode(const PlacementT &placement) {
  refuseAbove(kMaxDimensions, placement.dims.size(), "a tensor", "dimensions");
  size_t pieces = 0;
  for (const auto &dimension : placement.dims)
    pieces += countPieces(present(dimension));
  refuseAbove(kMaxPieces, pieces, "a tensor's placement", "pieces");
  std::vector<hp::Dimension> dims;
  dims.reserve(placement.dims.size());
  for (const auto &dimension : placement.dims)
    dims.push_back(decode(present(dimension)));
  std::vector<hp::Axis> partialAxes = decode(placement.partial_axes);
  refuseIf(hp::Placement::check(dims, partialAxes));
  return {std::move(dims), std::move(partialAxes), decode(placement.reduction)};
}

std::vector<hp::Axis> decode(const std::vector<std::unique_ptr<AxisT>> &axes) {
  refuseAbove(kMaxAxes, axes.size(), "a mesh", "axes");
  std::vector<hp::Axis> result;
  result.reserve(axes.size());
  for (const auto &axis : axes)
    result.push_back({axisName(present(axis).name), axis->size});
  // Any list of axes obeys the rules for a scalar's partial axes.
  refuseIf(hp::Placement::check({}, result));
  return result;
}

hp::Reduction decode(Reduction reduction) {
  if (reduction > Reduction::Min)
    throw std::invalid_argument("unknown reduction " + std::to_string(static_cast<int>(reduction)));
  return static_cast<hp::Reduction>(reduction);
}

hp::StepKind decode(StepKind kind) {
  if (kind > StepKind::AllReduce)
    throw std::invalid_argument("unknown kind of step " + std::to_string(static_cast<int>(kind)));
  return static_cast<hp::StepKind>(kind);
}

} // namespace hp::plan
