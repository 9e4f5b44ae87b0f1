#include "tools/hp-opt/Read.h"

#include "ir/dialect/Attributes.h"
#include "runtime/plan/Limits.h"
#include "tools/hp-opt/Screen.h"

#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Support/FileUtilities.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/SourceMgr.h"

#include <format>

using namespace mlir;

namespace hp {

/// Room for the largest constants, in hexadecimal.
static constexpr uint64_t kMaxIrBytes = 4 * plan::kMaxDataBytes;

namespace {
/// Finds what a short text can make huge: aliases of aliases, shapes, and splat constants.
class SizeCheck {
public:
  explicit SizeCheck(size_t textBytes) : unspentParts(kPartsPerByte * textBytes) {}

  /// Empty if there is none.
  std::string flawOf(ModuleOp module) {
    module.walk([&](Operation *op) { visitParts(op); });
    return flaw;
  }

private:
  /// Only aliases let the text have fewer bytes than what it builds has parts.
  static constexpr size_t kPartsPerByte = 16;

  void visitParts(Operation *op) {
    visit(Attribute(op->getAttrDictionary()), 1);
    visit(Attribute(LocationAttr(op->getLoc())), 1);
    for (Type type : op->getResultTypes())
      visit(type, 1);
  }

  template <typename Part>
  void visit(Part part, int depth) {
    if (!part || !flaw.empty())
      return;
    if (depth > kMaxIrNesting)
      flaw = std::format("its attributes nest more than {} deep", kMaxIrNesting);
    else if (unspentParts-- == 0)
      flaw = std::format("its aliases expand to more than {} parts for each byte", kPartsPerByte);
    else
      check(part);
    part.walkImmediateSubElements([&](Attribute inner) { visit(inner, depth + 1); },
                                  [&](Type inner) { visit(inner, depth + 1); });
  }

  void check(Type type) {
    auto tensor = dyn_cast<RankedTensorType>(type);
    if (!tensor)
      return;
    if (tensor.getRank() > plan::kMaxDimensions)
      flaw = std::format("a tensor has {} dimensions, but the most is {}", tensor.getRank(),
                         plan::kMaxDimensions);
    int64_t elements = 1;
    for (int64_t size : tensor.getShape())
      if (llvm::MulOverflow(elements, std::max<int64_t>(size, 1), elements) ||
          elements > plan::kMaxElements)
        flaw = std::format("a tensor has more than {} elements", plan::kMaxElements);
  }

  void check(Attribute attribute) {
    auto dense = dyn_cast<DenseIntOrFPElementsAttr>(attribute);
    if (!dense)
      return;
    check(dense.getType());
    const auto stored = static_cast<int64_t>(dense.getRawData().size());
    const int64_t copies = flaw.empty() && dense.isSplat() ? dense.getNumElements() : 1;
    if (stored != 0 && copies > (plan::kMaxDataBytes - dataBytes) / stored)
      flaw = std::format("its constants take more than the {} bytes that a plan holds",
                         plan::kMaxDataBytes);
    else
      dataBytes += copies * stored;
  }

  size_t unspentParts;
  int64_t dataBytes = 0;
  std::string flaw;
};
} // namespace

static std::unique_ptr<llvm::MemoryBuffer> openText(StringRef path, Location nowhere) {
  namespace fs = llvm::sys::fs;
  // Look before reading it all: it may be a huge file of another kind, or have no end.
  if (fs::file_status status; path != "-" && !fs::status(path, status)) {
    if (status.type() == fs::file_type::character_file) {
      emitError(nowhere) << path << " is a device; give the model.mlir of hp-export";
      return nullptr;
    }
    if (status.getSize() > kMaxIrBytes) {
      emitError(nowhere) << path << " has " << status.getSize() << " bytes, but IR has at most "
                         << kMaxIrBytes << "; give the model.mlir of hp-export";
      return nullptr;
    }
  }
  std::string problem;
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(path, &problem);
  if (!file)
    emitError(nowhere) << problem << "; hp-export writes one";
  return file;
}

OwningOpRef<ModuleOp> readModule(StringRef path, MLIRContext &context) {
  const Location nowhere = UnknownLoc::get(&context);
  std::unique_ptr<llvm::MemoryBuffer> file = openText(path, nowhere);
  if (!file)
    return nullptr;
  const size_t bytes = file->getBufferSize();
  const Screening screening = screenIr(file->getBuffer());
  if (screening.version > kIrVersion) {
    emitError(nowhere) << path << " has format version " << screening.version
                       << ", but this release reads up to version " << kIrVersion
                       << "; upgrade HyperPlan, or export the model again";
    return nullptr;
  }

  // An op's location is the model's line, which does not say what file is at fault.
  ScopedDiagnosticHandler nameTheFile(&context, [&](Diagnostic &diagnostic) {
    diagnostic.attachNote() << path
                            << " is truncated, corrupt or no export; export the model again";
    return failure();
  });
  if (!screening.flaw.empty()) {
    emitError(FileLineColLoc::get(&context, path, screening.line, 0)) << screening.flaw;
    return nullptr;
  }
  // It would parse, as an empty module.
  if (bytes == 0) {
    emitError(nowhere) << path << " is empty";
    return nullptr;
  }
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(std::move(file), SMLoc());
  OwningOpRef<ModuleOp> module =
      parseSourceFile<ModuleOp>(sources, ParserConfig(&context, /*verifyAfterParse=*/false));
  if (!module)
    return nullptr;
  if (const std::string flaw = SizeCheck(bytes).flawOf(*module); !flaw.empty()) {
    emitError(nowhere) << path << ": " << flaw;
    return nullptr;
  }
  if (failed(mlir::verify(*module)))
    return nullptr;
  return module;
}

} // namespace hp
