// Finds the files that --data names, and tells their formats apart.

#pragma once

#include "runtime/data/DataPart.h"

namespace hp {

/// In the order given. A folder stands for its .safetensors, .npy and .bin files, sorted by name,
/// with numbers by their value. Throws hp::Error if it has none.
std::vector<std::filesystem::path> listDataFiles(const std::vector<std::filesystem::path> &paths);

/// A part for each file. The .npy files of one folder make one part together if any is named after
/// an input other than the tokens. The files stay open, so this raises the process's limit on them.
std::vector<DataPart> openDataFiles(const std::vector<std::filesystem::path> &files,
                                    DataFitter &fitter, std::optional<TokenWidth> width);

} // namespace hp
