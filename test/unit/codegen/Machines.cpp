#include "test/unit/codegen/Machines.h"

#include "passes/fusion/codegen/Backend.h"
#include "passes/fusion/codegen/Link.h"
#include "passes/fusion/codegen/Mappings.h"

#include "llvm/IR/Constants.h"
#include "llvm/IR/InstrTypes.h"
#include "llvm/IR/Module.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <map>

#include <sys/mman.h>
#include <ucontext.h>

namespace hp::fusion {
namespace {

constexpr size_t kPage = 4096, kThreadStack = 32 << 10;

std::shared_ptr<char> mapCode(const std::string &code) {
  size_t bytes = llvm::alignTo(code.size(), kPage);
  std::shared_ptr<char> memory = guardedMemory(bytes);
  std::memcpy(memory.get(), code.data(), code.size());
  EXPECT_EQ(mprotect(memory.get(), bytes, PROT_READ | PROT_EXEC), 0);
  return memory;
}

/// One block at a time. Its threads take turns, each until it next waits, so that every wait is a
/// barrier for all of them.
struct Gpu {
  using Entry = void(void *, void *, void *, void *, void *, void *);
  static constexpr size_t kMostThreads = 1024, kParameters = 6;

  static inline Entry *entry;
  static inline std::vector<void *> pointers;
  static inline uint32_t block, thread, finished;
  static inline ucontext_t scheduler;
  static inline std::vector<ucontext_t> threads;
  static inline std::array<float, kMostThreads> offers;
  alignas(16) static inline std::array<float, kMostThreads / 32> shared;

  static uint32_t threadIndex() { return thread; }
  static uint32_t blockIndex() { return block; }
  static void wait(uint32_t) { swapcontext(&threads[thread], &scheduler); }
  static float shuffle(uint32_t, float value, uint32_t distance, uint32_t) {
    offers[thread] = value;
    wait(0);
    value = offers[thread ^ distance];
    wait(0);
    return value;
  }
  static void start() {
    entry(pointers[0], pointers[1], pointers[2], pointers[3], pointers[4], pointers[5]);
    ++finished;
  }

  static void prepare(ucontext_t &context, char *stack) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = kThreadStack;
    context.uc_link = &scheduler;
    makecontext(&context, start, 0);
  }

  static void launch(uint32_t blocks, uint32_t width) {
    std::shared_ptr<char> stacks = guardedMemory(width * kThreadStack);
    threads.resize(width);
    for (block = 0; block < blocks; ++block) {
      for (thread = 0; thread < width; ++thread)
        prepare(threads[thread], stacks.get() + thread * kThreadStack);
      for (finished = 0; finished == 0;)
        for (thread = 0; thread < width; ++thread)
          swapcontext(&scheduler, &threads[thread]);
      ASSERT_EQ(finished, width) << "the threads of a block differ in their barriers";
    }
  }
};

/// Points the module at `Gpu` for all that only a GPU has.
void emulate(llvm::Module &module) {
  auto constant = [&](auto *address, llvm::Type *type) {
    return llvm::ConstantExpr::getIntToPtr(
        llvm::ConstantInt::get(llvm::Type::getInt64Ty(module.getContext()),
                               reinterpret_cast<uintptr_t>(address)),
        type);
  };
  llvm::Type *pointer = llvm::PointerType::get(module.getContext(), 0);
  const std::map<llvm::StringRef, llvm::Constant *> stands = {
      {"llvm.nvvm.read.ptx.sreg.tid.x", constant(Gpu::threadIndex, pointer)},
      {"llvm.nvvm.read.ptx.sreg.ctaid.x", constant(Gpu::blockIndex, pointer)},
      {"llvm.nvvm.shfl.sync.bfly.f32", constant(Gpu::shuffle, pointer)},
      {"llvm.nvvm.bar.warp.sync", constant(Gpu::wait, pointer)},
      {"llvm.nvvm.barrier.cta.sync.aligned.all", constant(Gpu::wait, pointer)}};
  for (llvm::Function &function : module) {
    function.setCallingConv(llvm::CallingConv::C);
    if (function.getName().starts_with("llvm.nvvm."))
      function.replaceAllUsesWith(stands.at(function.getName()));
  }
  llvm::GlobalVariable &shared = *module.global_begin();
  shared.replaceAllUsesWith(constant(Gpu::shared.data(), shared.getType()));
  shared.eraseFromParent();
}

} // namespace

std::shared_ptr<char> guardedMemory(size_t bytes) {
  size_t usable = llvm::alignTo(bytes, kPage);
  auto *base = static_cast<char *>(
      mmap(nullptr, usable + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  EXPECT_EQ(mprotect(base + usable, kPage, PROT_NONE), 0);
  return {base + usable - bytes, [=](char *) { munmap(base, usable + kPage); }};
}

Run onCpu(const Kernel &kernel) {
  CompiledKernel compiled = llvm::cantFail(compileKernels(kernel, Target::Cpu)).front();
  if (compiled.code.empty())
    return nullptr;
  return [compiled, code = mapCode(compiled.code)](std::vector<void *> pointers) {
    auto *function =
        reinterpret_cast<void (*)(void **, int64_t, int64_t)>(code.get() + compiled.entry);
    for (int64_t end = compiled.items; end > 0; end -= 3)
      function(pointers.data(), std::max<int64_t>(end - 3, 0), end);
  };
}

Run onEmulatedGpu(const Kernel &kernel) {
  mlir::MLIRContext &context = *kernel.operands[0].getContext();
  loadKernelDialects(context);
  mlir::OwningOpRef<mlir::ModuleOp> module =
      mlir::ModuleOp::create(mlir::UnknownLoc::get(&context));
  CompiledKernel compiled{.name = "emulated"};
  if (kernel.operands.size() > Gpu::kParameters || failed(mapToCuda(kernel, *module, compiled)))
    return nullptr;
  llvm::LLVMContext llvmContext;
  std::unique_ptr<llvm::Module> lowered = llvm::cantFail(lowerToLlvm(*module, llvmContext));
  emulate(*lowered);
  std::optional<Image> image =
      linkAlone(llvm::cantFail(llvm::cantFail(Backend::create(Target::Cpu)).emit(*lowered)));
  if (!image)
    return nullptr;
  return
      [compiled, entry = image->entry, code = mapCode(image->bytes)](std::vector<void *> pointers) {
        Gpu::entry = reinterpret_cast<Gpu::Entry *>(code.get() + entry);
        Gpu::pointers = std::move(pointers);
        Gpu::pointers.resize(Gpu::kParameters);
        Gpu::launch(compiled.grid, compiled.block);
      };
}

} // namespace hp::fusion
