// Works out the nodes of one nest, from the results backwards.
//
// Each value of a group has a layout, whether or not it is ever stored. So the element that a point
// of the nest needs is an affine position in that layout, and a view only changes the position.

#pragma once

#include "passes/fusion/Calls.h"
#include "passes/fusion/Group.h"

namespace hp::fusion {

/// `offset + sum(point[d] * strides[d])`, over the dimensions of a nest.
struct Affine {
  int64_t offset = 0;
  std::vector<int64_t> strides;

  bool operator==(const Affine &) const = default;
};

/// Why a nest cannot be built with the sizes that it has.
struct Obstacle {
  enum class Remedy : uint8_t {
    None,
    /// Make `dim` two dimensions, of which the inner has the size `at`.
    Factor,
    /// Make two nests, of which the second begins at index `at` of `dim`.
    Cut,
  };
  Remedy remedy = Remedy::None;
  size_t dim = 0;
  int64_t at = 0;
};

/// The position of an equal node, or else of this one, appended.
unsigned intern(std::vector<Node> &nodes, Node node);

class NestBuilder {
public:
  /// `hasRows` says that the last of the sizes is that of the group's reductions.
  NestBuilder(const Group &group, const Layouts &layouts, llvm::ArrayRef<int64_t> sizes,
              bool hasRows)
      : group(group), layouts(layouts), sizes(sizes), hasRows(hasRows) {}

  /// The node for the element at `position` in the layout of a call's result. After an obstacle,
  /// nodes mean nothing.
  unsigned compute(mlir::Value result, const Affine &position);

  struct Computed {
    mlir::Value value;
    Affine position;
    unsigned node = 0;
  };

  std::vector<Node> nodes;
  std::vector<Computed> computed;
  std::optional<Obstacle> obstacle;

private:
  /// An entry for each dimension of a tensor.
  using Index = llvm::SmallVector<Affine, 4>;

  unsigned stop(Obstacle reason = {});
  Affine fixed(int64_t offset) const { return {offset, std::vector<int64_t>(sizes.size())}; }
  int64_t largest(const Affine &affine) const;
  Index indexOf(const Affine &position, const Layout &layout);

  /// The value is broadcast to the index.
  unsigned read(mlir::Value value, llvm::ArrayRef<Affine> index);
  unsigned computeFormula(AtenOp call, const FormulaCall &formula, const Index &index);
  unsigned computePart(const Concatenation &joined, mlir::Type type, Index index);
  unsigned computeRow(mlir::OpResult result, RowCall kind, Index index);

  const Group &group;
  const Layouts &layouts;
  llvm::ArrayRef<int64_t> sizes;
  bool hasRows;
};

} // namespace hp::fusion
