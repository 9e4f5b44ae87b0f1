#include "passes/emit/OutputFile.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Signals.h"

using namespace mlir;
namespace fs = llvm::sys::fs;

namespace hp {

/// Unlike a stream that is left to itself, this reports a full disk instead of aborting.
static std::error_code writeAll(llvm::raw_fd_ostream &out, StringRef contents) {
  out << contents;
  out.flush();
  std::error_code error = out.error();
  out.clear_error();
  return error;
}

static std::error_code replaceFile(StringRef path, StringRef contents) {
  if (path == "-")
    return writeAll(llvm::outs(), contents);
  bool isDevice = false; // Or a pipe: a rename would remove it.
  if (!fs::is_other(path, isDevice) && isDevice) {
    std::error_code error;
    llvm::raw_fd_ostream out(path, error);
    return error ? error : writeAll(out, contents);
  }
  // LLVM's TempFile would replace each % in the path, and in its folders' names too.
  const std::string partial =
      llvm::formatv("{0}.{1:x-}.partial", path, llvm::sys::Process::GetRandomNumber());
  std::error_code error;
  llvm::raw_fd_ostream out(partial, error, fs::CD_CreateNew);
  if (error)
    return error;
  const llvm::FileRemover remover(partial);
  llvm::sys::RemoveFileOnSignal(partial);
  error = writeAll(out, contents);
  return error ? error : fs::rename(partial, path);
}

LogicalResult writeFile(MLIRContext *context, StringRef path, StringRef contents) {
  if (std::error_code error = replaceFile(path, contents))
    return emitError(UnknownLoc::get(context))
           << "cannot write " << path << ": " << error.message();
  return success();
}

} // namespace hp
