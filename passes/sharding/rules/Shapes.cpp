// Ops that create tensors, or move their elements to places that depend on shapes alone.

#include "passes/sharding/rules/Table.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace hp::rules {
namespace {

int64_t elementsOf(const Shape &shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

/// The prime factors that `from` and `to` share at their outer and inner ends become common
/// factors, and what lies between stays whole. Both hold the same number of elements.
///
///   (4, 6) -> (6, 4)   is   (a B, C d) -> (a E, F d)   with a = d = 2
void pairFactors(RuleBuilder &b, Shape from, Shape to, TensorFactors &operand,
                 TensorFactors &result) {
  operand.assign(from.size(), unitDimension());
  result.assign(to.size(), unitDimension());
  auto appendRest = [&](Shape &sizes, TensorFactors &dims, size_t first, size_t last) {
    for (size_t i = first; i <= last; ++i)
      if (sizes[i] > 1)
        dims[i] = times(dims[i], b.whole(std::exchange(sizes[i], 1)));
  };
  for (size_t i = 0, j = 0; i < from.size() && j < to.size();) {
    if (from[i] == 1) {
      ++i;
    } else if (to[j] == 1) {
      ++j;
    } else if (int64_t common = std::gcd(from[i], to[j]); common > 1) {
      DimensionFactors factor = b.splittable(common);
      operand[i] = times(operand[i], factor);
      result[j] = times(result[j], factor);
      from[i] /= common;
      to[j] /= common;
    } else {
      // Skip to where the dimensions line up again, and pair that inner end.
      size_t lastFrom = i;
      size_t lastTo = j;
      for (int64_t have = from[i], want = to[j]; have != want;) {
        if (have < want)
          have *= from[++lastFrom];
        else
          want *= to[++lastTo];
      }
      int64_t tail = std::gcd(from[lastFrom], to[lastTo]);
      from[lastFrom] /= tail;
      to[lastTo] /= tail;
      appendRest(from, operand, i, lastFrom);
      appendRest(to, result, j, lastTo);
      i = lastFrom;
      j = lastTo;
      from[i] = to[j] = tail;
    }
  }
}

void reshape(RuleBuilder &b) {
  const Shape &from = b.shape("self");
  const Shape &to = b.resultShape();
  require(elementsOf(from) == elementsOf(to));
  TensorFactors operand;
  TensorFactors result;
  if (elementsOf(from) == 0) {
    operand = b.whole(from);
    result = b.whole(to);
  } else {
    pairFactors(b, from, to, operand, result);
  }
  b.operand("self", std::move(operand));
  b.sizeList("shape", result);
  b.result(0, std::move(result));
}

void permute(RuleBuilder &b) {
  TensorFactors dims = b.splittable(b.shape("self"));
  TensorFactors permuted;
  for (int64_t dim : b.integers("dims"))
    permuted.push_back(dims[wrapDim(dim, dims.size())]);
  require(std::ranges::is_permutation(dims, permuted));
  b.operand("self", std::move(dims));
  b.result(0, std::move(permuted));
}

void repeat(RuleBuilder &b) {
  TensorFactors copies;
  for (int64_t count : b.integers("repeats"))
    copies.push_back(count == 1 ? unitDimension() : b.splittable(count));
  TensorFactors dims = b.splittable(b.shape("self"));
  require(dims.size() <= copies.size());
  TensorFactors tiled = copies;
  for (size_t i = 0, added = copies.size() - dims.size(); i < dims.size(); ++i)
    tiled[added + i] = times(copies[added + i], dims[i]);
  b.operand("self", std::move(dims));
  b.sizeList("repeats", std::move(copies));
  b.result(0, std::move(tiled));
}

/// Binds j to the sliced dimension of `shape`, and k to the part of it that the slice keeps. A
/// rank's start and end are its shares of what lies before them.
void bindSlice(RuleBuilder &b, const Shape &shape, int64_t kept) {
  const int64_t size = shape[wrapDim(b.integer("dim"), shape.size())];
  if (b.integer("step") != 1) {
    b.bind('j', {b.whole(size)});
    b.bind('k', {b.whole(kept)});
    return;
  }
  auto position = [&](std::string_view name, int64_t otherwise) {
    int64_t index = b.has(name) ? b.integer(name) : otherwise;
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const int64_t start = position("start", 0);
  const int64_t end = std::max(start, position("end", size));
  Product before = b.part(start)[0];
  Product inside = b.part(end - start)[0];
  Product after = b.part(size - end)[0];
  b.bind('j', {DimensionFactors{before, inside, after}});
  b.bind('k', {DimensionFactors{inside}});
  if (b.has("start"))
    b.sizeScalar("start", {before});
  if (b.has("end"))
    b.sizeScalar("end", {before, inside});
}

void slice(RuleBuilder &b) {
  const Shape &kept = b.resultShape();
  bindSlice(b, b.shape("self"), kept[wrapDim(b.integer("dim"), kept.size())]);
  b.pattern("self[<j>] -> [<k>]");
}

void sliceBackward(RuleBuilder &b) {
  bindSlice(b, b.resultShape(), b.size("grad_output", b.integer("dim")));
  b.pattern("grad_output[<k>] -> [<j>] =input_sizes[<j>]");
}

void sliceScatter(RuleBuilder &b) {
  bindSlice(b, b.shape("self"), b.size("src", b.integer("dim")));
  b.pattern("self[<j>] src[<k>] -> [<j>]");
}

/// The factors of a concatenation, which grows by one part at a time.
class Concatenation {
public:
  Concatenation(RuleBuilder &b, const Shape &shape)
      : b(b), dim(wrapDim(b.integer("dim"), shape.size())) {
    for (size_t i = 0; i < shape.size(); ++i)
      joined.push_back(i == dim ? DimensionFactors() : b.splittable(shape[i]));
  }

  TensorFactors add(const Shape &shape) {
    require(shape.size() == joined.size());
    TensorFactors dims;
    for (size_t i = 0; i < shape.size(); ++i)
      dims.push_back(i == dim ? b.part(shape[i]) : joined[i]);
    joined[dim].push_back(dims[dim][0]);
    return dims;
  }
  const TensorFactors &dims() const { return joined; }
  TensorFactors parts() const {
    TensorFactors parts;
    for (const Product &term : joined[dim])
      parts.push_back({term});
    return parts;
  }

private:
  RuleBuilder &b;
  size_t dim;
  TensorFactors joined;
};

void cat(RuleBuilder &b) {
  Concatenation joined(b, b.resultShape());
  for (std::optional<size_t> index : b.operandList("tensors")) {
    if (!index)
      throw Mismatch();
    const Shape &shape = b.call.operands[*index].shape;
    // cat skips a tensor of shape [0], whatever the rank of the others.
    b.operand(*index, shape == Shape{0} ? b.whole(shape) : joined.add(shape));
  }
  b.result(0, joined.dims());
}

void splitWithSizes(RuleBuilder &b) {
  Concatenation joined(b, b.shape("self"));
  for (size_t i = 0; i < b.call.results.size(); ++i)
    b.result(i, joined.add(b.resultShape(i)));
  b.operand("self", joined.dims());
  b.sizeList("split_sizes", joined.parts());
}

/// Elements move along the listed dimensions, or through the flattened tensor if there are none.
void moveAlongDims(RuleBuilder &b) {
  TensorFactors dims = b.splittable(b.shape("self"));
  std::vector<int64_t> moved = b.integers("dims");
  for (const DimensionFactors &dim : dims)
    b.factorOf(dim).mustStayWhole = moved.empty();
  for (int64_t dim : moved)
    b.factorOf(dims[wrapDim(dim, dims.size())]).mustStayWhole = true;
  b.operand("self", dims);
  b.result(0, std::move(dims));
}

void constantPad(RuleBuilder &b) {
  TensorFactors dims = b.splittable(b.shape("self"));
  TensorFactors padded = dims;
  std::vector<int64_t> pad = b.integers("pad");
  require(pad.size() % 2 == 0 && pad.size() / 2 <= dims.size() &&
          dims.size() == b.resultShape().size());
  for (size_t pair = 0; pair < pad.size() / 2; ++pair) {
    size_t dim = dims.size() - 1 - pair;
    if (pad[2 * pair] == 0 && pad[2 * pair + 1] == 0)
      continue;
    b.factorOf(dims[dim]).mustStayWhole = true;
    padded[dim] = b.whole(b.resultShape()[dim]);
  }
  b.operand("self", std::move(dims));
  b.result(0, std::move(padded));
}

/// Binds < and > around the dimension of `shape` that the argument `name` picks.
void bindAround(RuleBuilder &b, const Shape &shape, std::string_view name) {
  auto dim = shape.begin() + static_cast<int64_t>(wrapDim(b.integer(name), shape.size()));
  b.bind('<', b.splittable(Shape(shape.begin(), dim)));
  b.bind('>', b.splittable(Shape(dim + 1, shape.end())));
}

void unfold(RuleBuilder &b) {
  bindAround(b, b.shape("self"), "dimension");
  b.pattern("self[<_>] -> [<_>_]");
}

void unfoldBackward(RuleBuilder &b) {
  bindAround(b, b.resultShape(), "dim");
  b.pattern("grad_in[<_>_] -> [<_>] =input_sizes[<_>]");
}

/// Binds . to the dimensions beside a diagonal, and returns all of those of `shape`.
TensorFactors bindBesideDiagonal(RuleBuilder &b, const Shape &shape) {
  size_t rows = wrapDim(b.integer("dim1"), shape.size());
  size_t columns = wrapDim(b.integer("dim2"), shape.size());
  TensorFactors dims;
  TensorFactors beside;
  for (size_t i = 0; i < shape.size(); ++i)
    dims.push_back(i == rows || i == columns ? b.whole(shape[i])
                                             : beside.emplace_back(b.splittable(shape[i])));
  b.bind('.', std::move(beside));
  return dims;
}

void diagonal(RuleBuilder &b) {
  b.operand("self", bindBesideDiagonal(b, b.shape("self")));
  b.pattern("-> [._]");
}

void diagonalBackward(RuleBuilder &b) {
  b.bind('#', bindBesideDiagonal(b, b.resultShape()));
  b.pattern("grad_output[._] -> [#] =input_sizes[#]");
}

void diagonalScatter(RuleBuilder &b) {
  b.bind('#', bindBesideDiagonal(b, b.resultShape()));
  b.pattern("self[#] src[._] -> [#]");
}

void diagonalEmbed(RuleBuilder &b) {
  b.bind('#', bindBesideDiagonal(b, b.resultShape()));
  b.pattern("self[._] -> [#]");
}

constexpr Row kShapeRows[] = {
    {"full", "-> [.] =size[.]"},
    // Their values depend on the position, so each rank makes all and keeps its part.
    {"arange arange.start arange.start_step linspace logspace eye eye.m", "-> [*]"},

    {"reshape", reshape, "self"},
    {"permute", permute, "self"},
    {"expand", "-> [.] =size[.] ~self[.]", "self"},
    {"repeat", repeat, "self"},
    {"view_as_real", "self[.] -> [._]"},
    {"view_as_complex", "self[._] -> [.]", "self"},

    {"slice.Tensor", slice, "self"},
    {"slice_backward", sliceBackward, "grad_output"},
    {"slice_scatter", sliceScatter, "self src"},
    {"select.int", "self[<_>] -> [<>]", "self"},
    {"select_backward", "grad_output[<>] -> [<_>] =input_sizes[<_>]", "grad_output"},
    {"select_scatter", "self[<D>] src[<>] -> [<D>]", "self src"},
    {"split_with_sizes", splitWithSizes, "self"},
    {"cat", cat, "tensors"},
    {"stack", "tensors[<>] -> [<_>]", "tensors"},

    {"flip roll", moveAlongDims, "self"},
    {"tril triu", "self[.RC] -> [.RC]", "self"},
    {"diagonal", diagonal, "self"},
    {"diagonal_backward", diagonalBackward, "grad_output"},
    {"diagonal_scatter", diagonalScatter, "self src"},
    {"diag_embed", diagonalEmbed, "self"},
    {"unfold", unfold, "self"},
    {"unfold_backward", unfoldBackward, "grad_in"},
    {"pixel_shuffle pixel_unshuffle", "self[.!___] -> [.___]", "self"},
    {"im2col", "self[.___] -> [.__]", "self"},
    {"col2im", "self[.__] -> [.___]", "self"},

    {"constant_pad_nd", constantPad, "self value"},
    {"reflection_pad1d replication_pad1d", "self[.c!_] -> [.c_]", "self"},
    {"reflection_pad2d replication_pad2d", "self[.c!__] -> [.c__]", "self"},
    {"reflection_pad3d replication_pad3d", "self[.c!___] -> [.c___]", "self"},
    {"reflection_pad1d_backward replication_pad1d_backward", "grad_output[.c!_] self[.cW] -> [.cW]",
     "grad_output"},
    {"reflection_pad2d_backward replication_pad2d_backward",
     "grad_output[.c!__] self[.cHW] -> [.cHW]", "grad_output"},
    {"reflection_pad3d_backward replication_pad3d_backward",
     "grad_output[.c!___] self[.cDHW] -> [.cDHW]", "grad_output"},
};

} // namespace

std::span<const Row> shapeRules() { return kShapeRows; }

} // namespace hp::rules
