// Ops that take positions from a tensor. Those positions are global, so the dimension that they
// point into stays whole.

#include "passes/sharding/rules/Table.h"

#include <algorithm>

namespace hp::rules {
namespace {

void keepWhole(RuleBuilder &b, const TensorFactors &dims) {
  for (const DimensionFactors &dim : dims)
    b.factorOf(dim).mustStayWhole = true;
}

void embeddingBackward(RuleBuilder &b) {
  b.pattern("grad_output[.e] indices[.] -> [Ve]");
  // A token's frequency is counted over all indices.
  if (b.flag("scale_grad_by_freq"))
    keepWhole(b, b.bound('.'));
}

/// Describes `self` and `indices` of self[indices], and binds . to the factors of `self`, i to
/// those that the indices broadcast to, and # to those of the selection.
void bindSelection(RuleBuilder &b) {
  std::vector<std::optional<size_t>> indices = b.operandList("indices");
  TensorFactors dims = b.splittable(b.shape("self"));
  require(indices.size() <= dims.size());
  indices.resize(dims.size());

  Shape common;
  std::vector<int64_t> indexed;
  TensorFactors selection;
  for (int64_t dim = 0; dim < std::ssize(dims); ++dim) {
    const std::optional<size_t> &index = indices[dim];
    if (!index) {
      selection.push_back(dims[dim]);
      continue;
    }
    const auto &[shape, kind] = b.call.operands[*index];
    require(kind == ElementKind::Integer);
    if (shape.size() > common.size())
      common.insert(common.begin(), shape.size() - common.size(), 1);
    std::transform(shape.rbegin(), shape.rend(), common.rbegin(), common.rbegin(),
                   [](int64_t own, int64_t others) { return own == 1 ? others : own; });
    b.factorOf(dims[dim]).mustStayWhole = true;
    indexed.push_back(dim);
  }
  require(!indexed.empty());

  TensorFactors picked = b.splittable(common);
  for (const std::optional<size_t> &index : indices)
    if (index)
      b.broadcast(*index, picked);
  // The indices' dimensions replace the indexed ones if those are adjacent, and otherwise go first.
  bool areAdjacent = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
  selection.insert(selection.begin() + (areAdjacent ? indexed.front() : 0), picked.begin(),
                   picked.end());
  b.operand("self", dims);
  b.bind('.', std::move(dims));
  b.bind('i', std::move(picked));
  b.bind('#', std::move(selection));
}

void index(RuleBuilder &b) {
  bindSelection(b);
  b.pattern("-> [#]");
}

/// self[mask] = values, where every selected position gets the same values.
void putUnderMask(RuleBuilder &b, size_t mask) {
  b.bind('m', b.splittable(b.call.operands[mask].shape));
  b.operand(mask, b.bound('m'));
  b.bind('1', {unitDimension()});
  b.pattern("self[m.] ~values[1.] -> [m.]");
}

void indexPut(RuleBuilder &b) {
  std::vector<std::optional<size_t>> indices = b.operandList("indices");
  std::optional<size_t> only = indices.size() == 1 ? indices[0] : std::nullopt;
  if (only && b.call.operands[*only].kind == ElementKind::Bool) {
    putUnderMask(b, *only);
    return;
  }
  bindSelection(b);
  b.pattern("~values[#] -> [.]");
  if (b.flag("accumulate"))
    b.addend(b.operandIndex("self"));
  else
    keepWhole(b, b.bound('i'));
}

/// Describes `self`, `index` and any `src` of a gather or scatter, and binds . to the factors of
/// `self`, # to those of `index`, and i to the one of `index` along `dim`. An index may be smaller
/// than the others, and then covers their start: such a dimension stays whole.
void bindGather(RuleBuilder &b) {
  const Shape &self = b.shape("self");
  const Shape &index = b.shape("index");
  const Shape &source = b.has("src") ? b.shape("src") : index;
  require(index.size() == self.size() && source.size() == self.size());
  const size_t along = wrapDim(b.integer("dim"), self.size());

  TensorFactors selfDims;
  TensorFactors indexDims;
  TensorFactors sourceDims;
  for (size_t dim = 0; dim < self.size(); ++dim) {
    bool isShared = index[dim] == source[dim] && (dim == along || index[dim] == self[dim]);
    indexDims.push_back(isShared ? b.splittable(index[dim]) : b.whole(index[dim]));
    sourceDims.push_back(isShared ? indexDims[dim] : b.whole(source[dim]));
    selfDims.push_back(isShared && dim != along ? indexDims[dim] : b.whole(self[dim]));
  }
  b.operand("self", selfDims);
  b.operand("index", indexDims);
  if (b.has("src"))
    b.operand("src", std::move(sourceDims));
  b.bind('i', {indexDims[along]});
  b.bind('.', std::move(selfDims));
  b.bind('#', std::move(indexDims));
}

void gather(RuleBuilder &b) {
  bindGather(b);
  b.pattern("-> [#]");
}

void scatter(RuleBuilder &b) {
  bindGather(b);
  b.pattern("-> [.]");
  keepWhole(b, b.bound('i'));
}

void scatterAdd(RuleBuilder &b) {
  bindGather(b);
  b.pattern("-> [.]");
  b.addend(b.operandIndex("self"));
}

/// One sequence serves all values, or each row has its own.
void searchSorted(RuleBuilder &b) {
  b.pattern(b.shape("sorted_sequence").size() == 1
                ? "sorted_sequence[S] ?sorter[S] self[.] -> [.]"
                : "sorted_sequence[.S] ?sorter[.S] self[.v] -> [.v]");
}

constexpr Row kIndexingRows[] = {
    {"embedding", "weight[Ve] indices[.] -> [.e]", "weight"},
    {"embedding_dense_backward", embeddingBackward, "grad_output"},
    // These know which rows they hold, so the table may split.
    {"hyperplan.embedding", "weight[ve] indices[.] rows[v] -> [.e]", "weight"},
    {"hyperplan.embedding_backward", "grad[.e] indices[.] rows[v] -> [ve]", "grad"},

    {"index.Tensor", index, "self"},
    {"index_put", indexPut, "self values"},
    {"index_select", "self[<D>] index[i] -> [<i>]", "self"},
    {"index_add", "+self[<D>] index[i] source[<i>] -> [<D>]", "self source"},
    {"index_copy", "self[<D>] index[I] source[<I>] -> [<D>]", "self source"},
    {"index_fill.int_Scalar", "self[<D>] index[*] -> [<D>]", "self value"},
    {"index_fill.int_Tensor", "self[<D>] index[*] value[] -> [<D>]", "self value"},

    {"gather", gather, "self"},
    {"scatter.src", scatter, "self src"},
    {"scatter.value", scatter, "self value"},
    {"scatter_reduce.two", scatter},
    {"scatter_add", scatterAdd, "self src"},

    // Which element of the source a position gets depends on the whole mask before it.
    {"masked_scatter", "self[*] mask[*] source[*] -> [*]", "self source"},
    {"masked_scatter_backward", "grad_output[*] mask[*] -> [*]", "grad_output"},
    // On a part of the batch, these check that each sample takes its own rows.
    {"hyperplan.scatter_rows", "self[bSh] mask[bS] source[bKh] -> [bSh]", "self source"},
    {"hyperplan.scatter_rows_backward", "grad[bSh] mask[bS] -> [bKh]", "grad"},

    {"isin.Tensor_Tensor", "elements[.] test_elements[*] -> [.]"},
    {"isin.Tensor_Scalar", "elements[.] -> [.]"},
    {"searchsorted.Tensor", searchSorted},
    {"bucketize.Tensor", "self[.] boundaries[_] -> [.]"},
};

} // namespace

std::span<const Row> indexingRules() { return kIndexingRows; }

} // namespace hp::rules
