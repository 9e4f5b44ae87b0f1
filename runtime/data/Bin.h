// Files of unsigned little-endian tokens, end to end, with or without the header that llm.c writes.

#pragma once

#include "runtime/data/TokenOptions.h"
#include "runtime/io/Safetensors.h"

namespace hp {

bool hasLlmcHeader(const InputFile &file);

/// A tensor of one dimension. Without a header or a `width`, the tokens must show their width, for
/// a model of `vocabulary` tokens; 0 if that is not known. Throws hp::Error, naming the file.
StoredTensor openBin(const std::shared_ptr<const InputFile> &file, std::optional<TokenWidth> width,
                     int64_t vocabulary);

} // namespace hp
