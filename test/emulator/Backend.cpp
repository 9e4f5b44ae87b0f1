#include "test/emulator/Backend.h"

#include "test/emulator/Memory.h"
#include "test/emulator/Settings.h"
#include "test/emulator/Stream.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <cstring>

namespace hp::emulator {
namespace {

c10::Device deviceAt(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

int indexOf(c10::Device device) {
  TORCH_CHECK(device.is_cuda(), "expected a CUDA device, but got ", device);
  TORCH_CHECK(device.index() < settings().devices, "CUDA error: invalid device ordinal");
  return device.has_index() ? device.index() : currentDevice();
}

Stream &streamOf(const c10::Stream &stream) {
  return Stream::of(indexOf(stream.device()), stream.id());
}

c10::Stream nameOf(const Stream &stream) {
  return c10::Stream(c10::Stream::UNSAFE, deviceAt(stream.device()), stream.id());
}

Event &eventAt(void *event) { return *static_cast<Event *>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(settings().devices);
  }
  c10::Device getDevice() const override { return deviceAt(indexOf(c10::kCUDA)); }
  void setDevice(c10::Device device) const override { setCurrentDevice(indexOf(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    setCurrentDevice(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return nameOf(Stream::current(indexOf(device)));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return nameOf(Stream::of(indexOf(device), 0));
  }
  /// libtorch never makes a new stream. It deals out 32 of each priority, round and round.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool isHighPriority) const override {
    constexpr int64_t kPoolSize = 32;
    static std::array<std::atomic<int64_t>, 2> dealt;
    int64_t id = 1 + (isHighPriority ? kPoolSize : 0) + dealt[isHighPriority]++ % kPoolSize;
    return nameOf(Stream::of(indexOf(device), id));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    streamOf(stream).makeCurrent();
    return previous;
  }
  void *getStreamNativeHandle(c10::Stream stream) const override {
    return streamOf(stream).handle();
  }
  bool queryStream(const c10::Stream &stream) const override { return streamOf(stream).query(); }
  void synchronizeStream(const c10::Stream &stream) const override {
    streamOf(stream).record().synchronize("stream");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    emulator::synchronizeDevice(indexOf(deviceAt(index)));
  }
  void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &stream) const override {
    shareBetweenStreams(data.get());
  }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of ", deviceAt(index),
                " cannot be recorded on ", stream);
    if (!*event)
      *event = new Event;
    eventAt(*event) = streamOf(stream).record();
  }
  void destroyEvent(void *event, c10::DeviceIndex index) const noexcept override {
    delete static_cast<Event *>(event);
  }
  void block(void *event, const c10::Stream &stream) const override {
    streamOf(stream).wait(eventAt(event));
  }
  bool queryEvent(void *event) const override { return eventAt(event).query(); }
  void synchronizeEvent(void *event) const override { eventAt(event).synchronize("event"); }
  double elapsedTime(void *first, void *second, c10::DeviceIndex index) const override {
    using Milliseconds = std::chrono::duration<float, std::milli>;
    return Milliseconds(eventAt(second).time() - eventAt(first).time()).count();
  }
};

class DeviceAllocator final : public c10::DeviceAllocator {
public:
  c10::DataPtr allocate(size_t bytes) override {
    requireInitialized();
    c10::Device device = deviceAt(currentDevice());
    if (bytes == 0)
      return {nullptr, device};
    void *data = allocateOnDevice(bytes, Stream::current(currentDevice()));
    TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes");
    return {data, data, freeOnDevice, device};
  }
  void copy_data(void *to, const void *from, size_t bytes) const override {
    std::array<Access, 2> accesses{{{to, bytes, true}, {from, bytes, false}}};
    Stream::current(currentDevice()).takeTurn("copy of a storage", accesses);
    std::memcpy(behind(to), behind(from), bytes);
  }
  void recordStream(const c10::DataPtr &data, c10::Stream stream) override {
    shareBetweenStreams(data.get());
  }

  bool initialized() override { return isInitialized; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    requireInitialized();
    Usage usage = usageOf(index);
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    stats.allocated_bytes[all] = {.current = static_cast<int64_t>(usage.allocated),
                                  .peak = static_cast<int64_t>(usage.mostAllocated)};
    stats.reserved_bytes[all].increase(usage.reserved);
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    return {settings().memoryBytes - usageOf(index).reserved, settings().memoryBytes};
  }
  void emptyCache(c10::MempoolId_t pool) override { refuse("emptyCache"); }
  void resetAccumulatedStats(c10::DeviceIndex index) override { refuse("resetAccumulatedStats"); }
  void resetPeakStats(c10::DeviceIndex index) override { refuse("resetPeakStats"); }

  /// libtorch's allocator has no devices until Context::lazyInitDevice.
  void requireInitialized() const {
    TORCH_CHECK(isInitialized, "the CUDA allocator is not initialized");
  }

  bool isInitialized = false;

private:
  static void refuse(const std::string &call) { fail(call + " is not emulated"); }
};

class PinnedAllocator final : public c10::Allocator {
public:
  c10::DataPtr allocate(size_t bytes) override {
    void *data = bytes != 0 ? allocatePinned(bytes) : nullptr;
    return {data, data, freePinned, c10::kCPU};
  }
  void copy_data(void *to, const void *from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

DeviceAllocator &allocator() {
  static auto *const instance = new DeviceAllocator;
  return *instance;
}

class Hooks final : public at::CUDAHooksInterface {
public:
  void init() const override {
    TORCH_CHECK(isAvailable(), "No CUDA GPUs are available");
    allocator().isInitialized = true;
    observeOwnOps();
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  int getNumGPUs() const override { return settings().devices; }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return Guard().getDevice().index(); }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return allocator().isInitialized;
  }
  c10::Device getDeviceFromPtr(void *data) const override {
    std::optional<int> index = deviceOf(data);
    TORCH_CHECK(index, "the pointer is not in the memory of any CUDA device");
    return deviceAt(*index);
  }
  bool isPinnedPtr(const void *data) const override { return isPinned(data); }
  c10::Allocator *getPinnedMemoryAllocator() const override {
    static auto *const pinned = new PinnedAllocator;
    return pinned;
  }
  c10::Allocator *getCUDADeviceAllocator() const override { return &allocator(); }
};

const bool kIsRegistered = [] {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator());
  at::CUDAHooksRegistry()->Register("CUDAHooks",
                                    [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  return true;
}();

} // namespace

c10::Allocator &deviceAllocator() { return allocator(); }

} // namespace hp::emulator
