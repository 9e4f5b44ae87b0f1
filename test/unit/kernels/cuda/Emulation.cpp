// Defines the functions of kernels/cuda/Device.h on the host, so that the kernels' own source runs
// without a GPU. Each CUDA thread is a fiber.
//
// Where a GPU is free to choose, the emulation is unkind. A warp runs all the way to a barrier
// before the next one starts, shared memory starts as NaN, and an asynchronous copy leaves NaN
// until it is awaited. So a missing barrier or wait gives a wrong result every time.

#include "test/unit/kernels/cuda/Emulation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include <hwy/base.h>
#include <ucontext.h>

namespace hp::kernels::cuda {
namespace {

constexpr int kNanByte = 0xff;
/// The bytes after shared memory, in which a stray write shows.
constexpr int kMargin = 64;

/// An exception could not leave a fiber.
void require(bool condition, const char *complaint) {
  if (condition)
    return;
  std::fprintf(stderr, "emulated GPU: %s\n", complaint);
  std::abort();
}

/// swapcontext would make a system call at each of millions of switches. The builtins make none.
struct Context {
  void *registers[5];
};
[[gnu::noinline]] void jumpTo(Context &context) { __builtin_longjmp(context.registers, 1); }
void saveAndJump(Context &from, Context &to) {
  if (__builtin_setjmp(from.registers) == 0)
    jumpTo(to);
}
/// Through a pointer, or the optimiser would infer what a switch leaves unchanged.
void (*volatile switchContext)(Context &, Context &) = saveAndJump;

enum class Stop : uint8_t { Exchange, Barrier, Exit };

struct Copy {
  void *to;
  const void *from;
  int bytes;
};

struct Thread {
  int index = 0;
  Context context{};
  std::unique_ptr<char[]> stack;
  Stop stop = Stop::Exit;
  std::vector<Copy> openCopies;
  std::deque<std::vector<Copy>> copyGroups;
};

/// What a lane shows to the rest of its warp.
using Offer = std::array<uint32_t, 3>;
using Offers = std::array<Offer, kLanes>;

struct Gpu {
  std::mutex busy;
  std::deque<Thread> threads;
  Context scheduler{};

  const std::function<void()> *kernel = nullptr;
  int blockThreads = 0;
  int64_t block = 0, layer = 0;
  /// The first expectation that failed.
  const char *complaint = nullptr;
  std::vector<char> shared;
  Thread *running = nullptr;
  /// Of the exchange that the warp is entering, and of the one that it is leaving.
  Offers entering{}, leaving{};
} gpu;

void stopAt(Stop stop) {
  gpu.running->stop = stop;
  switchContext(gpu.running->context, gpu.scheduler);
}

void fiberMain() {
  stopAt(Stop::Exit);
  while (true) {
    (*gpu.kernel)();
    gpu.running->openCopies.clear();
    gpu.running->copyGroups.clear();
    stopAt(Stop::Exit);
  }
}

void addThread() {
  constexpr size_t kStackBytes = 1 << 16;
  Thread &thread = gpu.threads.emplace_back();
  thread.index = int(gpu.threads.size()) - 1;
  thread.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {.ss_sp = thread.stack.get(), .ss_size = kStackBytes};
  fiber.uc_link = nullptr;
  makecontext(&fiber, fiberMain, 0);
  gpu.running = &thread;
  if (__builtin_setjmp(gpu.scheduler.registers) == 0)
    setcontext(&fiber);
}

/// Runs a warp to its next barrier, or to its end.
Stop runWarp(int warp) {
  const Thread &first = gpu.threads[size_t(warp) * kLanes];
  do {
    for (int lane = 0; lane < kLanes; ++lane) {
      gpu.running = &gpu.threads[first.index + lane];
      switchContext(gpu.scheduler, gpu.running->context);
      require(gpu.running->stop == first.stop, "the lanes of a warp diverged");
    }
    gpu.leaving = gpu.entering;
  } while (first.stop == Stop::Exchange);
  return first.stop;
}

void runBlock(int warps) {
  Stop stop = Stop::Barrier;
  while (stop != Stop::Exit) {
    stop = runWarp(0);
    for (int warp = 1; warp < warps; ++warp)
      require(runWarp(warp) == stop, "only some warps reached a barrier");
  }
}

const Offers &exchange(Offer offer) {
  gpu.entering[laneIndex()] = offer;
  stopAt(Stop::Exchange);
  return gpu.leaving;
}

/// An element of the fragment that the lanes offered as their word `word`.
uint32_t bitsAt(const Offers &offers, int word, int row, int column) {
  return offers[row * 4 + column / 2][word] >> column % 2 * 16 & 0xffff;
}
double valueAt(const Offers &offers, int word, int row, int column) {
  return std::bit_cast<float>(bitsAt(offers, word, row, column) << 16);
}

float truncate(double value) {
  auto nearest = float(value);
  return std::abs(nearest) > std::abs(value) ? std::nextafter(nearest, 0.0F) : nearest;
}

} // namespace

Device currentDevice() { return emulatedDevice; }

void emulate(const Grid &grid, void *stream, const std::function<void()> &thread) {
  require(grid.blocks > 0 && grid.layers > 0 && grid.threads > 0 && grid.threads % kLanes == 0,
          "a malformed grid");
  require(grid.sharedBytes <= emulatedDevice.sharedBytes, "too much shared memory");
  if (onLaunch)
    onLaunch(stream);
  std::scoped_lock lock(gpu.busy);
  while (int(gpu.threads.size()) < grid.threads)
    addThread();
  gpu.kernel = &thread;
  gpu.blockThreads = grid.threads;
  gpu.complaint = nullptr;
  for (gpu.layer = 0; gpu.layer < grid.layers; ++gpu.layer) {
    for (gpu.block = 0; gpu.block < grid.blocks; ++gpu.block) {
      gpu.shared.assign(grid.sharedBytes + kMargin, char(kNanByte));
      runBlock(grid.threads / kLanes);
      require(std::count(gpu.shared.end() - kMargin, gpu.shared.end(), char(kNanByte)) == kMargin,
              "a write past shared memory");
    }
  }
  if (gpu.complaint)
    throw std::runtime_error(gpu.complaint);
}

int threadIndex() { return gpu.running->index; }
int threadsOfBlock() { return gpu.blockThreads; }
int64_t blockIndex() { return gpu.block; }
int64_t layerIndex() { return gpu.layer; }
char *sharedMemory() { return gpu.shared.data(); }
void syncBlock() { stopAt(Stop::Barrier); }

void expect(bool condition, const char *complaint) {
  if (!condition && !gpu.complaint)
    gpu.complaint = complaint;
}

template <int Bytes>
void copyAsync(void *to, const void *from, bool valid) {
  require((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % Bytes == 0,
          "a misaligned copy");
  require(to >= sharedMemory() && to <= sharedMemory() + gpu.shared.size() - kMargin - Bytes,
          "a copy past shared memory");
  std::memset(to, kNanByte, Bytes);
  gpu.running->openCopies.push_back({to, valid ? from : nullptr, Bytes});
}
template void copyAsync<4>(void *, const void *, bool);
template void copyAsync<16>(void *, const void *, bool);

void commitCopies() {
  gpu.running->copyGroups.push_back(std::move(gpu.running->openCopies));
  gpu.running->openCopies.clear();
}

void awaitCopies(int pendingGroups) {
  auto &groups = gpu.running->copyGroups;
  for (; int(groups.size()) > pendingGroups; groups.pop_front()) {
    for (auto [to, from, bytes] : groups.front()) {
      if (from)
        std::memcpy(to, from, bytes);
      else
        std::memset(to, 0, bytes);
    }
  }
}

uint32_t roundToBFloat16(float first, float second) {
  auto round = [](float value) -> uint32_t {
    return hwy::BitCastScalar<uint16_t>(hwy::BF16FromF32(value));
  };
  return round(first) | round(second) << 16;
}
float quickDivide(float dividend, float divisor) { return dividend * (1 / divisor); }
float quickExp(float exponent) {
  float power = std::exp2(exponent * kLog2OfE);
  return std::fpclassify(power) == FP_SUBNORMAL ? 0 : power;
}
float floatFromBits(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t bitsOfFloat(float value) { return std::bit_cast<uint32_t>(value); }

float shuffleXor(float value, int laneMask) {
  return floatFromBits(exchange({bitsOfFloat(value)})[laneIndex() ^ laneMask][0]);
}

uint32_t transpose(uint32_t fragment) {
  const Offers &offers = exchange({fragment});
  int from = laneIndex() % 4 * 2, column = laneIndex() / 4;
  return bitsAt(offers, 0, from, column) | bitsAt(offers, 0, from + 1, column) << 16;
}

void multiplyAdd(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const Offers &offers = exchange({a0, a1, b});
  for (int i = 0; i < 4; ++i) {
    int row = laneIndex() / 4, column = laneIndex() % 4 * 2 + i % 2;
    double sum = c[i];
    for (int k = 0; k < 8; ++k)
      sum += valueAt(offers, i / 2, row, k) * valueAt(offers, 2, column, k);
    c[i] = truncate(sum);
  }
}

} // namespace hp::kernels::cuda
