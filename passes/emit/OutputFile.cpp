#include "passes/emit/OutputFile.h"

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/FileSystem.h"

using namespace llvm;

namespace hp {

/// Unlike a stream that is left to itself, this reports a full disk instead of aborting.
static std::error_code writeAll(raw_fd_ostream &out, StringRef contents) {
  out << contents;
  out.flush();
  std::error_code error = out.error();
  out.clear_error();
  return error;
}

static std::error_code replaceFile(StringRef path, StringRef contents) {
  if (path == "-")
    return writeAll(outs(), contents);
  bool isDevice = false; // Or a pipe: a rename would remove it.
  if (!sys::fs::is_other(path, isDevice) && isDevice) {
    std::error_code error;
    raw_fd_ostream out(path, error);
    return error ? error : writeAll(out, contents);
  }
  Expected<sys::fs::TempFile> file = sys::fs::TempFile::create(path + ".%%%%%%.partial");
  if (!file)
    return errorToErrorCode(file.takeError());
  raw_fd_ostream out(file->FD, /*shouldClose=*/false);
  std::error_code error = writeAll(out, contents);
  std::error_code closing = errorToErrorCode(error ? file->discard() : file->keep(path));
  return error ? error : closing;
}

mlir::LogicalResult writeFile(mlir::MLIRContext *context, StringRef path, StringRef contents) {
  if (std::error_code error = replaceFile(path, contents))
    return emitError(mlir::UnknownLoc::get(context))
           << "cannot write " << path << ": " << error.message();
  return success();
}

} // namespace hp
