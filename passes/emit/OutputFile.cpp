#include "passes/emit/OutputFile.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/FileSystem.h"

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
  llvm::Expected<fs::TempFile> file = fs::TempFile::create(path + ".%%%%%%.partial");
  if (!file)
    return llvm::errorToErrorCode(file.takeError());
  llvm::raw_fd_ostream out(file->FD, /*shouldClose=*/false);
  std::error_code error = writeAll(out, contents);
  std::error_code closing = llvm::errorToErrorCode(error ? file->discard() : file->keep(path));
  return error ? error : closing;
}

LogicalResult writeFile(MLIRContext *context, StringRef path, StringRef contents) {
  if (std::error_code error = replaceFile(path, contents))
    return emitError(UnknownLoc::get(context))
           << "cannot write " << path << ": " << error.message();
  return success();
}

} // namespace hp
