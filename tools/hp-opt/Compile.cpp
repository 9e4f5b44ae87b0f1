#include "tools/hp-opt/Compile.h"

#include "passes/Passes.h"
#include "passes/analysis/Step.h"

#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace hp {

static DialectRegistry dialects() {
  DialectRegistry registry;
  registry.insert<HPDialect, func::FuncDialect>();
  return registry;
}

/// "model.py:41: error: layers.2.norm: ...": users know their model's lines, not our IR.
static void print(Diagnostic &diagnostic) {
  Origin origin(diagnostic.getLocation());
  StringRef severity = "remark";
  if (diagnostic.getSeverity() != DiagnosticSeverity::Remark)
    severity = diagnostic.getSeverity() == DiagnosticSeverity::Error ? "error" : "warning";
  llvm::errs() << (origin.line.empty() ? "hp-opt" : origin.line) << ": " << severity << ": "
               << (origin.module.empty() ? "" : origin.module + ": ") << diagnostic << "\n";
  for (Diagnostic &note : diagnostic.getNotes())
    llvm::errs() << "note: " << note << "\n";
}

static LogicalResult checkPaths(const CompileJob &job, StringRef input, Location nowhere) {
  for (StringRef output : {job.options.planPath, job.options.reportPath}) {
    StringRef folder = llvm::sys::path::parent_path(output);
    if (!folder.empty() && !llvm::sys::fs::is_directory(folder))
      return emitError(nowhere) << "cannot write " << output << ": there is no folder " << folder;
    if (llvm::sys::fs::is_directory(output))
      return emitError(nowhere) << "cannot write " << output << ": it is a folder";
    if (llvm::sys::fs::equivalent(output, input))
      return emitError(nowhere) << "cannot write " << output << ": it is the input";
  }
  StringRef report = job.options.reportPath;
  if (!report.empty() && report != "-" && !report.ends_with_insensitive(".json"))
    return emitError(nowhere) << "--report " << report << ": the name must end in .json";
  if (!report.empty() && report == job.options.planPath)
    return emitError(nowhere) << "the plan and the report cannot both be " << report;
  return success();
}

static LogicalResult compileIn(MLIRContext &context, const CompileJob &job) {
  Location nowhere = UnknownLoc::get(&context);
  SmallString<128> input(job.input);
  if (llvm::sys::fs::is_directory(input))
    llvm::sys::path::append(input, "model.mlir");
  if (failed(checkPaths(job, input, nowhere)))
    return failure();
  std::string problem;
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(input, &problem);
  if (!file)
    return emitError(nowhere) << problem << "; hp-export writes one";
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(file), SMLoc());
  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (!module)
    return failure();

  PassManager passes(&context);
  buildPipeline(passes, job.options);
  if (!job.dumpFolder.empty())
    passes.enableIRPrintingToFileTree(
        /*shouldPrintBeforePass=*/nullptr, [](Pass *, Operation *) { return true; },
        /*printModuleScope=*/false, /*printAfterOnlyOnChange=*/false,
        /*printAfterOnlyOnFailure=*/false, job.dumpFolder,
        OpPrintingFlags().enableDebugInfo().useLocalScope());
  return passes.run(*module);
}

bool compile(const CompileJob &job) {
  MLIRContext context(dialects(), MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  context.getDiagEngine().registerHandler(print);
  return succeeded(compileIn(context, job));
}

bool runPasses(int argc, char **argv) {
  registerPasses();
  registerCanonicalizerPass();
  registerCSEPass();
  DialectRegistry registry = dialects();
  return succeeded(MlirOptMain(argc, argv, "HyperPlan's passes\n", registry));
}

} // namespace hp
