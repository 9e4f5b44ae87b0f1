// From MLIR's dialects through LLVM to an object file or PTX.

#pragma once

#include "passes/fusion/Kernel.h"

#include "mlir/IR/BuiltinOps.h"

#include <memory>

namespace llvm {
class LLVMContext;
class Module;
} // namespace llvm
struct LLVMOpaqueTargetMachine;

namespace hp::fusion {

/// Loads the dialects that kernels are written in.
void loadKernelDialects(mlir::MLIRContext &context);

/// Lowers `module` to the LLVM dialect in place, and translates it.
llvm::Expected<std::unique_ptr<llvm::Module>> lowerToLlvm(mlir::ModuleOp module,
                                                          llvm::LLVMContext &context);

/// LLVM's code generator for x86-64-v3 or sm_80. It never looks at the machine that it runs on, so
/// a plan is the same wherever it is compiled.
class Backend {
public:
  static llvm::Expected<Backend> create(Target target);
  /// What x86-64-v3 adds to processors without AVX.
  static std::vector<std::string> cpuFeatures();

  /// An ELF object, or PTX text.
  llvm::Expected<std::string> emit(llvm::Module &module) const;

private:
  Backend(Target target, LLVMOpaqueTargetMachine *machine);

  Target target;
  std::shared_ptr<LLVMOpaqueTargetMachine> machine;
};

} // namespace hp::fusion
