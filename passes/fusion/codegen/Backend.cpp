// LLVM is reached through its C interface, whose headers cost next to nothing to compile.

#include "passes/fusion/codegen/Backend.h"

#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm-c/Core.h"
#include "llvm-c/Target.h"
#include "llvm-c/TargetMachine.h"
#include "llvm-c/Transforms/PassBuilder.h"
#include "llvm/IR/Module.h"

using namespace mlir;

namespace hp::fusion {

/// The loops are vectors already, so this only tidies. No pass here makes a loop into a call.
static constexpr const char *kCpuPasses =
    "function(simplifycfg,early-cse,instcombine<no-verify-fixpoint>,loop-mssa(licm),simplifycfg)";
/// A GPU's thread loads vectors, but computes on scalars. Left as vectors, pairs of floats would be
/// packed into 64 bits and unpacked again.
static constexpr const char *kCudaPasses = "function(simplifycfg,early-cse,instcombine<no-verify-"
                                           "fixpoint>,scalarizer,early-cse),globaldce";

void loadKernelDialects(MLIRContext &context) {
  context.loadDialect<arith::ArithDialect, cf::ControlFlowDialect, LLVM::LLVMDialect,
                      math::MathDialect, scf::SCFDialect, vector::VectorDialect>();
  registerBuiltinDialectTranslation(context);
  registerLLVMDialectTranslation(context);
}

llvm::Expected<std::unique_ptr<llvm::Module>> lowerToLlvm(ModuleOp module,
                                                          llvm::LLVMContext &context) {
  LLVMTypeConverter types(module.getContext());
  RewritePatternSet patterns(module.getContext());
  populateSCFToControlFlowConversionPatterns(patterns);
  populateMathToLLVMConversionPatterns(types, patterns);
  vector::populateVectorBroadcastLoweringPatterns(patterns);
  populateVectorToLLVMConversionPatterns(types, patterns);
  arith::populateArithToLLVMConversionPatterns(types, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(types, patterns);
  ub::populateUBToLLVMConversionPatterns(types, patterns);
  LLVMConversionTarget target(*module.getContext());
  target.addLegalOp<ModuleOp>();
  if (succeeded(verify(module)) &&
      succeeded(applyFullConversion(module, target, std::move(patterns))))
    if (std::unique_ptr<llvm::Module> lowered = translateModuleToLLVMIR(module, context))
      return lowered;
  return llvm::createStringError("a kernel could not be lowered to LLVM");
}

static llvm::Error takeMessage(char *message) {
  llvm::Error error = llvm::createStringError(llvm::Twine("LLVM: ") + message);
  LLVMDisposeMessage(message);
  return error;
}

Backend::Backend(Target target, LLVMTargetMachineRef machine)
    : target(target), machine(machine, LLVMDisposeTargetMachine) {}

llvm::Expected<Backend> Backend::create(Target target) {
  bool isCpu = target == Target::Cpu;
  if (isCpu) {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
  } else {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  }
  const char *triple = isCpu ? "x86_64-unknown-linux-gnu" : "nvptx64-nvidia-cuda";
  LLVMTargetRef found = nullptr;
  char *message = nullptr;
  if (LLVMGetTargetFromTriple(triple, &found, &message))
    return takeMessage(message);
  // By default products and sums are not contracted, and division and roots are exact.
  return Backend(target, LLVMCreateTargetMachine(found, triple, isCpu ? "x86-64-v3" : "sm_80",
                                                 isCpu ? "" : "+ptx70", LLVMCodeGenLevelDefault,
                                                 LLVMRelocPIC, LLVMCodeModelSmall));
}

std::vector<std::string> Backend::cpuFeatures() {
  return {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"};
}

llvm::Expected<std::string> Backend::emit(llvm::Module &module) const {
  LLVMModuleRef handle = llvm::wrap(&module);
  char *triple = LLVMGetTargetMachineTriple(machine.get());
  LLVMSetTarget(handle, triple);
  LLVMDisposeMessage(triple);
  LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(machine.get());
  LLVMSetModuleDataLayout(handle, layout);
  LLVMDisposeTargetData(layout);

  LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
  llvm::Error error = llvm::unwrap(LLVMRunPasses(
      handle, target == Target::Cpu ? kCpuPasses : kCudaPasses, machine.get(), options));
  LLVMDisposePassBuilderOptions(options);
  if (error)
    return error;

  LLVMMemoryBufferRef buffer = nullptr;
  char *message = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine.get(), handle,
                                          target == Target::Cpu ? LLVMObjectFile : LLVMAssemblyFile,
                                          &message, &buffer))
    return takeMessage(message);
  std::string bytes(LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer));
  LLVMDisposeMemoryBuffer(buffer);
  return bytes;
}

} // namespace hp::fusion
