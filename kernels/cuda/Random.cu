// An element's index in the whole tensor is its row's start plus its column's position. A thread
// keeps to one pack of columns and walks down the rows, so it reads their positions once.

#include "kernels/Philox.h"
#include "kernels/cuda/Kernels.h"
#include "kernels/cuda/Packs.h"

#include <algorithm>

namespace hp::kernels::cuda {
namespace {

constexpr int kThreads = 256, kBlocksOfProcessor = 4;

HP_DEVICE int64_t checkedPosition(const Positions &positions, int64_t index) {
  const int64_t position = positions.data[index];
  expect(position >= 0 && position < positions.end,
         "hyperplan.uniform or dropout: 'positions' holds an index outside 'global_shape'");
  return position;
}

/// What one dimension adds to each row's start.
struct Offsets {
  Positions positions;
  /// How far a step along it goes: in the part's rows, and in the whole tensor's elements.
  int64_t rowStride;
  uint64_t globalStride;
  int64_t rows;
  bool isFirst;
  uint64_t *rowStarts;
};

HP_KERNEL(kThreads, 1) void addOffsets(Offsets call) {
  const int64_t row = blockIndex() * kThreads + threadIndex();
  if (row >= call.rows)
    return;
  int64_t position = checkedPosition(call.positions, row / call.rowStride % call.positions.count);
  call.rowStarts[row] = (call.isFirst ? 0 : call.rowStarts[row]) + position * call.globalStride;
}

struct Walk {
  Draw call;
  Positions columns;
  /// How many threads share a pack of columns.
  int64_t walkers;
};

template <typename T>
struct Row {
  uint64_t start;
  Pack<T> values;
};

template <typename T>
HP_KERNEL(kThreads, kBlocksOfProcessor)
void draw(Walk walk) {
  constexpr int kSize = kPackSize<T>;
  const Draw &call = walk.call;
  const auto *values = static_cast<const T *>(call.values.data);
  const int64_t rows = call.values.count, width = call.values.width;
  const Packs<T> packs{width};
  const int64_t thread = blockIndex() * kThreads + threadIndex(), walker = thread / packs.count();
  if (walker >= walk.walkers)
    return;
  const Span span = packs[thread % packs.count()];
  const int64_t first = walk.columns.data[span.first];
  bool isRun = true;
  for (int i = 0; i < span.count; ++i)
    isRun &= checkedPosition(walk.columns, span.first + i) == first + i;

  const RandomStream stream{uint64_t(call.seed[0]), uint32_t(call.seed[1]), call.op};
  auto fetch = [&](int64_t row) {
    return Row<T>{call.rowStarts ? call.rowStarts[row] : 0,
                  values ? load(values + row * width, span) : Pack<T>{}};
  };
  Row<T> next = fetch(walker);
  for (int64_t row = walker; row < rows; row += walk.walkers) {
    const Row<T> current = next;
    if (row + walk.walkers < rows)
      next = fetch(row + walk.walkers);
    float random[kSize];
    if (isRun && (current.start + first) % 4 == 0) {
      HP_UNROLL
      for (int group = 0; group < kSize / 4; ++group) {
        const std::array<float, 4> four = stream.four((current.start + first) / 4 + group);
        HP_UNROLL
        for (int i = 0; i < 4; ++i)
          random[4 * group + i] = four[i];
      }
    } else {
      HP_UNROLL
      for (int i = 0; i < kSize; ++i)
        random[i] =
            i < span.count ? stream.at(current.start + walk.columns.data[span.first + i]) : 0;
    }
    // A product rather than a choice: as in PyTorch, a dropped NaN or infinity gives NaN.
    store(static_cast<T *>(call.result) + row * width, span, makePack<T>([&](int i) {
            return values ? current.values[i] * (random[i] >= call.p ? call.scale : 0) : random[i];
          }));
  }
}

} // namespace

void run(const Draw &call, const std::vector<Positions> &dimensions, void *stream) {
  const int64_t rows = call.values.count;
  Walk walk{call, dimensions.back()};
  Offsets offsets{{}, 1, uint64_t(walk.columns.end), rows, true, call.rowStarts};
  for (size_t d = dimensions.size() - 1; d-- > 0; offsets.isFirst = false) {
    offsets.positions = dimensions[d];
    launch(addOffsets, {divideUp(rows, kThreads), kThreads}, stream, offsets);
    offsets.rowStride *= dimensions[d].count;
    offsets.globalStride *= dimensions[d].end;
  }
  if (dimensions.size() == 1)
    walk.call.rowStarts = nullptr;

  const int64_t resident = int64_t{currentDevice().processors} * kBlocksOfProcessor * kThreads;
  withElement(call.values.element, [&]<typename T>() {
    const int64_t packs = Packs<T>{call.values.width}.count();
    walk.walkers = std::clamp<int64_t>(resident / packs, 1, rows);
    launch(draw<T>, {divideUp(walk.walkers * packs, kThreads), kThreads}, stream, walk);
  });
}

} // namespace hp::kernels::cuda
