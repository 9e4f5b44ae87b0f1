// Takes each kernel from its description to code: mapping, lowering, LLVM, and linking.

#include "passes/fusion/Kernel.h"
#include "passes/fusion/codegen/Backend.h"
#include "passes/fusion/codegen/Link.h"
#include "passes/fusion/codegen/Mappings.h"
#include "passes/fusion/codegen/Nests.h"

#include "llvm/ADT/SetVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/LLVMContext.h"
#include "llvm/IR/Module.h"

using namespace mlir;

namespace hp::fusion {

/// Such as "fused_silu_mul": its first few different ops.
static std::string kernelName(const Kernel &kernel) {
  constexpr size_t kMostWords = 6;
  llvm::SetVector<StringRef> words;
  for (const Nest &nest : kernel.nests) {
    for (const Node &node : nest.nodes) {
      if (node.formula)
        words.insert(node.formula->name.split('.').second.split('.').first.trim('_'));
      else if (isReduction(node))
        words.insert(node.kind == Node::Kind::Sum ? "sum" : "max");
    }
  }
  if (words.empty())
    words.insert("copy");
  return "fused_" + llvm::join(words.getArrayRef().take_front(kMostWords), "_");
}

static llvm::Expected<CompiledKernel> compileKernel(const Kernel &kernel, Target target,
                                                    const Backend &backend) {
  CompiledKernel compiled;
  compiled.name = kernelName(kernel);
  if (kernel.nests.empty() || !hasSupportedTypes(kernel))
    return compiled;
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(kernel.operands[0].getContext()));
  if (target == Target::Cpu) {
    mapToCpu(kernel, *module, compiled);
  } else {
    // For the formulas, which may then use a GPU's own instructions.
    (*module)->setAttr(attr::kTarget, StringAttr::get(module->getContext(), "cuda"));
    if (failed(mapToCuda(kernel, *module, compiled)))
      return compiled;
  }

  llvm::LLVMContext context;
  llvm::Expected<std::unique_ptr<llvm::Module>> lowered = lowerToLlvm(*module, context);
  if (!lowered)
    return lowered.takeError();
  llvm::Expected<std::string> output = backend.emit(**lowered);
  if (!output)
    return output.takeError();

  if (target == Target::Cuda) {
    if (!StringRef(*output).contains(".extern"))
      compiled.code = std::move(*output);
  } else if (std::optional<Image> image = linkAlone(*output)) {
    compiled.code = std::move(image->bytes);
    compiled.entry = image->entry;
    compiled.features = Backend::cpuFeatures();
  }
  return compiled;
}

llvm::Expected<std::vector<CompiledKernel>> compileKernels(ArrayRef<Kernel> kernels,
                                                           Target target) {
  std::vector<CompiledKernel> results;
  if (kernels.empty())
    return results;
  loadKernelDialects(*kernels[0].operands[0].getContext());
  llvm::Expected<Backend> backend = Backend::create(target);
  if (!backend)
    return backend.takeError();
  for (const Kernel &kernel : kernels) {
    llvm::Expected<CompiledKernel> compiled = compileKernel(kernel, target, *backend);
    if (!compiled)
      return compiled.takeError();
    results.push_back(std::move(*compiled));
  }
  return results;
}

} // namespace hp::fusion
