// How the host divides a call among blocks, and lays out its workspace.

#pragma once

#include "kernels/mhc/Boundary.h"
#include "kernels/mhc/cuda/Fragments.h"

#include <algorithm>
#include <stdexcept>

namespace hp::kernels::mhc::cuda {

/// The widest load.
inline constexpr int kChunkBytes = 16;
template <typename T>
inline constexpr int kChunkColumns = kChunkBytes / sizeof(T);

/// A tile is a few tokens by a slice of the width. Each thread copies one chunk of each array.
inline constexpr int kTileTokens = kFragment;
inline constexpr int kWarpChunks = kLanes / kTileTokens;
template <typename T>
inline constexpr int kWarpColumns = kWarpChunks * kChunkColumns<T>;
/// With more, a thread would have fewer than the 255 registers that the backward needs.
inline constexpr int kMaxWarps = 8, kMaxThreads = kMaxWarps * kLanes;

HP_HOST_DEVICE constexpr int64_t divideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A block keeps to one slice, so that its share of phi and of phi's gradient stays on the chip.
/// A team has one block for each slice, and takes every `teams`-th run of tokens.
struct Tiling {
  int warps;
  int64_t slices, teams;

  Grid grid(size_t sharedBytes) const { return {slices, threads(), sharedBytes, teams}; }
  HP_HOST_DEVICE int threads() const { return warps * kLanes; }
};

/// Picks the width of slice that leaves the fewest processors idle. A block of so many warps needs
/// `sharedBytes`, and takes at most `mostTiles` tiles.
template <typename T>
Tiling chooseTiling(const Shape &shape, size_t (*sharedBytes)(int warps),
                    int64_t mostTiles = INT32_MAX) {
  Device device = currentDevice();
  int64_t tiles = divideUp(shape.tokens, kTileTokens);
  int64_t fewestTeams = std::max<int64_t>(divideUp(tiles, mostTiles), 1);
  Tiling best{};
  int64_t leastTime = INT64_MAX;
  for (int warps = 1; warps <= kMaxWarps && sharedBytes(warps) <= device.sharedBytes; ++warps) {
    int64_t slices = divideUp(shape.width, warps * kWarpColumns<T>);
    int64_t waves = divideUp(slices * fewestTeams, device.processors);
    int64_t teams = waves * device.processors / slices;
    // A tile's barriers and latencies take about as long as the work of four warps.
    int64_t time = waves * divideUp(tiles, teams) * (warps + 4);
    if (time <= leastTime) {
      leastTime = time;
      best = {warps, slices, std::min(teams, tiles)};
    }
  }
  return best;
}

/// Calls `body` with the types of the streams and of the gain as its template arguments.
template <typename Body>
void withTypes(const Shape &shape, Body body) {
  if (shape.streams == Dtype::Float32 && shape.gain == Dtype::Float32)
    body.template operator()<float, float>();
  else if (shape.streams == Dtype::BFloat16 && shape.gain == Dtype::Float32)
    body.template operator()<BFloat16, float>();
  else if (shape.streams == Dtype::BFloat16 && shape.gain == Dtype::BFloat16)
    body.template operator()<BFloat16, BFloat16>();
  else
    throw std::invalid_argument("hyperplan.mhc_boundary: on a GPU the streams must be bfloat16 or "
                                "float32. Convert them, or run float64 on the CPU.");
}

/// Whether every row of these arrays consists of whole, aligned chunks.
template <typename T, typename... Arrays>
bool areChunked(const Shape &shape, const Arrays *...arrays) {
  return shape.width % kChunkColumns<T> == 0 &&
         ((reinterpret_cast<uintptr_t>(arrays) % kChunkBytes == 0) && ...);
}

/// Hands out consecutive arrays. Without memory, it only measures them.
class Workspace {
public:
  explicit Workspace(void *memory = nullptr) : memory(static_cast<char *>(memory)) {}

  template <typename Element>
  Element *take(int64_t count) {
    constexpr int kAlignment = 256;
    char *array = memory ? memory + used : nullptr;
    used += divideUp(count * sizeof(Element), kAlignment) * kAlignment;
    return reinterpret_cast<Element *>(array);
  }
  size_t usedBytes() const { return used; }

private:
  char *memory;
  size_t used = 0;
};

} // namespace hp::kernels::mhc::cuda
