#include "kernels/Gpu.h"
#include "kernels/Operands.h"
#include "kernels/Ops.h"
#include "kernels/Philox.h"
#include "kernels/cpu/Kernels.h"

#include <array>
#include <vector>

namespace hp::kernels {
namespace {

constexpr OperandCheck kUniform{"hyperplan.uniform"}, kDropout{"hyperplan.dropout"};
/// Values made at a time: few enough to be used from the first-level cache.
constexpr int64_t kDrawsInABlock = 4096;

/// The checked operands that say which values a rank draws.
struct Source {
  Source(const OperandCheck &check, at::TensorList positions, at::IntArrayRef globalShape,
         const Tensor &seed, int64_t stream)
      : check(check), positions(positions), globalShape(globalShape), seed(seed),
        op(uint32_t(stream)) {
    check.is("seed", seed, {2}, at::kLong);
    TORCH_CHECK(positions.size() == globalShape.size(), check.op, ": 'positions' has ",
                positions.size(), " tensors, but needs one for each dimension of ", globalShape);
    for (const Tensor &indices : positions) {
      check.is("positions", indices, {indices.numel()}, at::kLong);
      check.shareDevice({seed, indices});
      shape.push_back(indices.numel());
    }
  }

  OperandCheck check;
  at::TensorList positions;
  at::IntArrayRef globalShape;
  Tensor seed;
  uint32_t op;
  /// Of the part.
  at::DimVector shape;
};

/// Makes those values on the CPU.
class RandomPart {
public:
  explicit RandomPart(const Source &source) : offsets(source.positions.size()) {
    const auto &[check, positions, globalShape, seed, op, sizes] = source;
    auto seeds = seed.accessor<const int64_t, 1>();
    stream = {.seed = uint64_t(seeds[0]), .step = uint32_t(seeds[1]), .op = op};
    uint64_t stride = 1;
    for (size_t d = positions.size(); d-- > 0; stride *= globalShape[d]) {
      auto position = positions[d].accessor<const int64_t, 1>();
      offsets[d].resize(sizes[d]);
      for (int64_t i = 0; i < sizes[d]; ++i) {
        TORCH_CHECK_INDEX(position[i] >= 0 && position[i] < globalShape[d], check.op,
                          ": 'positions' holds ", position[i], ", which is outside dimension ", d,
                          " of ", globalShape);
        offsets[d][i] = position[i] * stride;
      }
    }
    if (offsets.empty())
      offsets = {{0}};
    const std::vector<uint64_t> &columns = offsets.back();
    runLengths.assign(columns.size(), 1);
    for (size_t i = columns.size(); i-- > 1;)
      if (columns[i] == columns[i - 1] + 1)
        runLengths[i - 1] += runLengths[i];
  }

  /// Writes `count` values from the part's row-major element `first` on.
  void generate(int64_t first, int64_t count, float *result) const {
    for (int64_t done = 0; done < count;) {
      // Runs that follow on in the whole tensor are joined, so that short rows vectorise too.
      uint64_t start = globalIndex(first + done);
      int64_t length = 0;
      do
        length += runLengths[(first + done + length) % runLengths.size()];
      while (done + length < count && globalIndex(first + done + length) == start + length);
      length = std::min(length, count - done);
      cpu::uniform(stream, start, length, result + done);
      done += length;
    }
  }

private:
  uint64_t globalIndex(uint64_t element) const {
    uint64_t index = 0;
    for (size_t d = offsets.size(); d-- > 0; element /= offsets[d].size())
      index += offsets[d][element % offsets[d].size()];
    return index;
  }

  RandomStream stream;
  /// What each position of each dimension adds to the global index. A scalar has one dimension
  /// here.
  std::vector<std::vector<uint64_t>> offsets;
  /// How many positions of the last dimension are consecutive, from each one on.
  std::vector<int64_t> runLengths;
};

/// Applies dropout to `self`, or writes the values themselves if that is undefined.
void gpuDraw(const Tensor &self, const Source &source, double p, double scale, Tensor &out) {
  std::vector<Tensor> positions;
  std::vector<cuda::Positions> dimensions;
  // A scalar counts as having one dimension.
  for (size_t d = 0; d < std::max<size_t>(source.positions.size(), 1); ++d) {
    const bool isScalar = source.positions.empty();
    positions.push_back(isScalar ? source.seed.new_zeros(1) : source.positions[d].contiguous());
    dimensions.push_back({positions[d].const_data_ptr<int64_t>(), positions[d].numel(),
                          isScalar ? 1 : source.globalShape[d]});
  }
  DenseInput seed(source.seed);
  DenseOutput result(out);
  Tensor values = self.defined() ? self.contiguous() : self;
  cuda::Rows rows = rowsOf(result.tensor());
  rows.data = values.defined() ? values.const_data_ptr() : nullptr;
  Tensor rowStarts = source.seed.new_empty(rows.count);
  cuda::Draw call{.values = rows,
                  .seed = seed.data<int64_t>(),
                  .op = source.op,
                  .p = float(p),
                  .scale = float(scale),
                  .result = result.bytes(),
                  .rowStarts = static_cast<uint64_t *>(rowStarts.mutable_data_ptr())};
  onGpuOf(out, [&](void *stream) { cuda::run(call, dimensions, stream); });
  result.finish();
}

Tensor &fill(const Source &source, Tensor &out) {
  if (out.is_cuda()) {
    if (out.numel() > 0)
      gpuDraw({}, source, 0, 0, out);
    return out;
  }
  TORCH_CHECK(out.is_cpu(), source.check.op, ": there is no kernel for ", out.device());
  RandomPart part(source);
  DenseOutput result(out);
  forEachBlock(out.numel(), kDrawsInABlock, [&](int64_t first, int64_t count) {
    part.generate(first, count, result.data() + first);
  });
  result.finish();
  return out;
}

void referenceDropout(const Tensor &self, const Source &source, double p, double scale,
                      Tensor &out) {
  Tensor random = self.new_empty(self.sizes(), at::kFloat);
  out.copy_(widened(self).mul(fill(source, random).ge(p)).mul(scale));
}

void vectorDropout(const Tensor &self, const Source &source, double p, double scale, Tensor &out) {
  RandomPart part(source);
  DenseInput input(self);
  DenseOutput result(out);
  forEachBlock(out.numel(), kDrawsInABlock, [&](int64_t first, int64_t count) {
    std::array<float, kDrawsInABlock> random;
    part.generate(first, count, random.data());
    cpu::dropout(input.data() + first, random.data(), float(p), float(scale), count,
                 result.data() + first);
  });
  result.finish();
}

} // namespace

Tensor uniform(at::TensorList positions, at::IntArrayRef globalShape, const Tensor &seed,
               int64_t stream) {
  Source source(kUniform, positions, globalShape, seed, stream);
  Tensor out = seed.new_empty(source.shape, at::kFloat);
  return fill(source, out);
}

Tensor &uniformOut(at::TensorList positions, at::IntArrayRef globalShape, const Tensor &seed,
                   int64_t stream, Tensor &out) {
  Source source(kUniform, positions, globalShape, seed, stream);
  kUniform.is("out", out, source.shape, at::kFloat);
  kUniform.shareDevice({seed, out});
  return fill(source, out);
}

Tensor &dropoutOut(const Tensor &self, at::TensorList positions, at::IntArrayRef globalShape,
                   double p, const Tensor &seed, int64_t stream, Tensor &out) {
  Source source(kDropout, positions, globalShape, seed, stream);
  kDropout.isFloating("self", self);
  kDropout.is("self", self, source.shape, self.scalar_type());
  kDropout.isLike("out", out, self);
  TORCH_CHECK(p >= 0 && p <= 1, kDropout.op, ": 'p' is ", p, ", but must be from 0 to 1");
  kDropout.shareDevice({self, seed, out});
  auto *kernel = kernelFor(self, vectorDropout, gpuDraw, referenceDropout);
  kernel(self, source, p, p < 1 ? 1 / (1 - p) : 0, out);
  return out;
}

Tensor dropout(const Tensor &self, at::TensorList positions, at::IntArrayRef globalShape, double p,
               const Tensor &seed, int64_t stream) {
  Tensor out = self.new_empty(self.sizes());
  return dropoutOut(self, positions, globalShape, p, seed, stream, out);
}

} // namespace hp::kernels
