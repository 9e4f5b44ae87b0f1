#include "runtime/comm/Overlap.h"

#include <algorithm>
#include <cstring>

namespace hp {

Part partAt(const Placement &placement, const Coordinates &at) {
  Part part;
  for (const Dimension &dimension : placement.dims())
    part.push_back(dimension.runs(at));
  return part;
}

Shape rowMajorStrides(const Shape &shape) {
  Shape strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;)
    strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

void Overlap::append(std::vector<Span> &spans, Span span) {
  if (!spans.empty() && spans.back().source + spans.back().length == span.source &&
      spans.back().result + spans.back().length == span.result)
    spans.back().length += span.length;
  else
    spans.push_back(span);
}

Overlap::Overlap(const Part &source, const Part &result)
    : dims(source.size()), sizes(source.size()) {
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    auto a = source[dim].begin();
    auto b = result[dim].begin();
    // Where the runs `a` and `b` start in their local tensors.
    int64_t localA = 0;
    int64_t localB = 0;
    while (a != source[dim].end() && b != result[dim].end()) {
      int64_t start = std::max(a->start, b->start);
      int64_t end = std::min(a->start + a->length, b->start + b->length);
      if (start < end) {
        append(dims[dim], {localA + start - a->start, localB + start - b->start, end - start});
        sizes[dim] += end - start;
      }
      if (a->start + a->length == end)
        localA += (a++)->length;
      else
        localB += (b++)->length;
    }
  }
}

int64_t Overlap::elements() const {
  int64_t product = 1;
  for (int64_t size : sizes)
    product *= size;
  return product;
}

Overlap Overlap::compacted(int64_t Span::*side) const {
  Overlap compact = *this;
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    compact.dims[dim].clear();
    int64_t next = 0;
    for (Span span : dims[dim]) {
      span.*side = next;
      next += span.length;
      append(compact.dims[dim], span);
    }
  }
  return compact;
}

Overlap Overlap::packing() const { return compacted(&Span::result); }

Overlap Overlap::unpacking() const { return compacted(&Span::source); }

std::vector<Overlap::Box> Overlap::boxes(std::span<const int64_t> sourceStrides,
                                         std::span<const int64_t> resultStrides) const {
  std::vector<Box> all(1);
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    const std::vector<Span> &spans = dims[dim];
    std::vector<Box> extended;
    // Spans of one length at even distances become two dimensions of one box.
    for (size_t first = 0, end = 0; first < spans.size(); first = end) {
      const Span &span = spans[first], &second = spans[std::min(first + 1, spans.size() - 1)];
      const int64_t sourceStep = second.source - span.source;
      const int64_t resultStep = second.result - span.result;
      auto followsOn = [&](const Span &next, const Span &last) {
        return next.length == span.length && next.source - last.source == sourceStep &&
               next.result - last.result == resultStep;
      };
      for (end = first + 1; end < spans.size() && followsOn(spans[end], spans[end - 1]);)
        ++end;
      for (Box box : all) {
        auto addDimension = [&](int64_t size, int64_t inSource, int64_t inResult) {
          box.shape.push_back(size);
          box.sourceStrides.push_back(inSource * sourceStrides[dim]);
          box.resultStrides.push_back(inResult * resultStrides[dim]);
        };
        addDimension(static_cast<int64_t>(end - first), sourceStep, resultStep);
        addDimension(span.length, 1, 1);
        box.sourceOffset += span.source * sourceStrides[dim];
        box.resultOffset += span.result * resultStrides[dim];
        extended.push_back(std::move(box));
      }
    }
    all = std::move(extended);
  }
  return all;
}

/// One copy. Inner dimensions that are dense on both sides count as a single larger element.
class Overlap::Copy {
public:
  Copy(const Overlap &overlap, StridedMemory source, StridedMemory result, int64_t elementBytes)
      : dims(overlap.dims), source(source), result(result), elementBytes(elementBytes),
        outer(dims.size()), unitBytes(elementBytes) {
    for (; outer > 0 && dims[outer - 1].size() == 1; --outer) {
      const Span &span = dims[outer - 1].front();
      if (span.length > 1 && !isDense(outer - 1))
        break;
      this->source.data += span.source * sourceStep(outer - 1);
      this->result.data += span.result * resultStep(outer - 1);
      unitBytes *= span.length;
    }
  }

  void run() const {
    if (outer == 0)
      move(source.data, result.data, unitBytes);
    else
      visit(0, source.data, result.data);
  }

private:
  int64_t sourceStep(size_t dim) const { return source.strides[dim] * elementBytes; }
  int64_t resultStep(size_t dim) const { return result.strides[dim] * elementBytes; }
  bool isDense(size_t dim) const {
    return sourceStep(dim) == unitBytes && resultStep(dim) == unitBytes;
  }

  static void move(const std::byte *from, std::byte *to, int64_t bytes) {
    // Constant sizes become single instructions, which matters when transposing.
    if (bytes == 4)
      std::memmove(to, from, 4);
    else if (bytes == 8)
      std::memmove(to, from, 8);
    else if (from != to)
      std::memmove(to, from, bytes);
  }

  void visit(size_t dim, const std::byte *from, std::byte *to) const {
    int64_t fromStep = sourceStep(dim);
    int64_t toStep = resultStep(dim);
    for (const Span &span : dims[dim]) {
      const std::byte *first = from + span.source * fromStep;
      std::byte *target = to + span.result * toStep;
      if (dim + 1 < outer)
        for (int64_t i = 0; i < span.length; ++i)
          visit(dim + 1, first + i * fromStep, target + i * toStep);
      else if (isDense(dim))
        move(first, target, span.length * unitBytes);
      else
        for (int64_t i = 0; i < span.length; ++i)
          move(first + i * fromStep, target + i * toStep, unitBytes);
    }
  }

  const std::vector<std::vector<Span>> &dims;
  StridedMemory source, result;
  int64_t elementBytes;
  /// The dimensions to loop over.
  size_t outer;
  int64_t unitBytes;
};

void Overlap::copy(StridedMemory source, StridedMemory result, int64_t elementBytes) const {
  if (elements() > 0)
    Copy(*this, source, result, elementBytes).run();
}

} // namespace hp
