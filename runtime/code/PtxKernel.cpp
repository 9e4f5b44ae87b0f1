#include "runtime/code/PtxKernel.h"

#include "runtime/Error.h"
#include "runtime/Text.h"

#include <dlfcn.h>

#include <array>
#include <format>

namespace hp {
namespace {

/// The few functions of cuda.h that are needed. Each returns 0 for success; handles are pointers.
class CudaDriver {
public:
  static const CudaDriver &get() {
    static const CudaDriver kDriver;
    return kDriver;
  }

  std::string describe(int status) const {
    const char *text = nullptr;
    return cuGetErrorString(status, &text) == 0 ? text : std::format("error {}", status);
  }

  int (*cuGetErrorString)(int status, const char **text) = nullptr;
  int (*cuCtxGetCurrent)(void **context) = nullptr;
  int (*cuModuleLoadDataEx)(void **module, const void *image, unsigned count, int *options,
                            void **values) = nullptr;
  int (*cuModuleGetFunction)(void **function, void *module, const char *name) = nullptr;
  int (*cuLaunchKernel)(void *function, unsigned gridX, unsigned gridY, unsigned gridZ,
                        unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes,
                        void *stream, void **parameters, void **extra) = nullptr;

private:
  CudaDriver() : library(::dlopen("libcuda.so.1", RTLD_NOW)) {
    if (!library)
      throw Error("CUDA's driver, libcuda.so.1, cannot be opened");
    find(cuGetErrorString, "cuGetErrorString");
    find(cuCtxGetCurrent, "cuCtxGetCurrent");
    find(cuModuleLoadDataEx, "cuModuleLoadDataEx");
    find(cuModuleGetFunction, "cuModuleGetFunction");
    find(cuLaunchKernel, "cuLaunchKernel");
  }

  template <typename Function>
  void find(Function *&function, const char *name) const {
    function = reinterpret_cast<Function *>(::dlsym(library, name));
    if (!function)
      throw Error(std::format("CUDA's driver lacks {}", name));
  }

  void *library;
};

/// It is never unloaded: that waits for the GPU, which may never finish after a peer has failed.
void *loadModule(const CudaDriver &driver, const plan::KernelT &table) {
  constexpr int kErrorLogBuffer = 5, kErrorLogBytes = 6;
  std::array<char, 1024> log{};
  std::array options{kErrorLogBuffer, kErrorLogBytes};
  // A number is passed in a pointer's place.
  std::array<void *, 2> values{log.data(), reinterpret_cast<void *>(log.size() - 1)};
  const std::string text(table.code.begin(), table.code.end());
  void *module = nullptr;
  if (int status = driver.cuModuleLoadDataEx(&module, text.c_str(), options.size(), options.data(),
                                             values.data()))
    throw Error(std::format("CUDA's driver refuses the PTX of '{}' ({}: {})", table.name,
                            driver.describe(status), printable(log.data())));
  return module;
}

} // namespace

PtxKernel::PtxKernel(const plan::KernelT &table) : table(&table) {
  const CudaDriver &driver = CudaDriver::get();
  void *context = nullptr;
  if (driver.cuCtxGetCurrent(&context) != 0 || !context)
    throw Error("this GPU does not belong to CUDA's driver");
  if (int status =
          driver.cuModuleGetFunction(&function, loadModule(driver, table), table.name.c_str()))
    throw Error(
        std::format("CUDA's driver cannot load '{}' ({})", table.name, driver.describe(status)));
}

void PtxKernel::launch(std::span<void *const> addresses, void *stream) const {
  // The driver wants the address of each parameter, and copies them before it returns.
  std::vector<void *> parameters;
  parameters.reserve(addresses.size());
  for (void *const &address : addresses)
    parameters.push_back(const_cast<void **>(&address));
  const CudaDriver &driver = CudaDriver::get();
  if (int status = driver.cuLaunchKernel(function, table->blocks, 1, 1, table->threads, 1, 1, 0,
                                         stream, parameters.data(), nullptr))
    throw Error(std::format("the launch of the kernel '{}' failed: {}", table->name,
                            driver.describe(status)));
}

} // namespace hp
