// hp-opt's two ways to run. Both print their own errors, and return whether they succeeded.

#pragma once

#include "passes/Options.h"

namespace hp {

struct CompileJob {
  std::string input;
  /// Where the IR after each pass goes, if anywhere.
  std::string dumpFolder;
  CompileOptions options;
};

bool compile(const CompileJob &job);

/// Takes `mlir-opt`'s command line.
bool runPasses(int argc, char **argv);

} // namespace hp
