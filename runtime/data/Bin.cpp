#include "runtime/data/Bin.h"

#include "runtime/Error.h"

#include <algorithm>
#include <format>

namespace hp {
namespace {

/// As llm.c's dev/data/data_common.py writes it. Zeros follow, up to kLlmcHeaderBytes.
struct LlmcHeader {
  int32_t magic = 0, version = 0, tokens = 0;
};
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr int32_t kGpt2Magic = 20240520, kLlama3Magic = 20240801, kQuizMagic = 20240522;
constexpr int32_t kGpt2Version = 1, kLlama3Version = 7;

LlmcHeader llmcHeaderOf(const InputFile &file) {
  LlmcHeader header;
  file.read(0, &header, std::min<uint64_t>(sizeof header, file.size()));
  return header;
}

StoredTensor openLlmc(const std::shared_ptr<const InputFile> &file) {
  const std::string path = file->path();
  const LlmcHeader header = llmcHeaderOf(*file);
  if (header.magic == kQuizMagic)
    throw Error(std::format("{} holds llm.c's multiple-choice questions, not a stream of tokens; "
                            "leave it out",
                            path));
  const bool isWide = header.magic == kLlama3Magic;
  if (const int32_t known = isWide ? kLlama3Version : kGpt2Version; header.version != known)
    throw Error(std::format("{} has version {} of llm.c's header {}, and this release reads {}; "
                            "save its tokens as .npy",
                            path, header.version, header.magic, known));
  StoredTensor tokens{
      {"tokens", isWide ? c10::kUInt32 : c10::kUInt16, {header.tokens}}, file, kLlmcHeaderBytes};
  const int64_t wanted = kLlmcHeaderBytes + tokens.bytes();
  if (header.tokens < 0 || static_cast<uint64_t>(wanted) != file->size())
    throw Error(std::format("{} is truncated or corrupt: its llm.c header counts {} tokens, which "
                            "end at byte {}, but it has {} bytes; write it again",
                            path, header.tokens, wanted, file->size()));
  return tokens;
}

/// Looks at the halves of some 32-bit words. In a file of uint32 the upper half is all but zero,
/// and in one of uint16 it is a token like the lower. Anything between the two proves neither.
std::optional<TokenWidth> widthShownBy(const InputFile &file, int64_t vocabulary) {
  constexpr uint64_t kPlaces = 4, kWordsInAPlace = 4096;
  constexpr int64_t kEvidence = 16;
  struct Half {
    int64_t sum = 0;
    /// How often it is more than the upper half of any token.
    int64_t large = 0;
  } lower, upper;
  const uint64_t stride = (file.size() / 4 + kPlaces - 1) / kPlaces;
  std::vector<uint32_t> words;
  for (uint64_t first = 0; first < file.size() / 4; first += stride) {
    words.resize(std::min({kWordsInAPlace, stride, file.size() / 4 - first}));
    file.read(first * 4, words.data(), words.size() * 4);
    for (uint32_t word : words)
      for (auto [half, value] : {std::pair(&lower, word & 0xffff), std::pair(&upper, word >> 16)}) {
        half->sum += value;
        half->large += value > (vocabulary - 1) >> 16;
      }
  }
  if (lower.large >= kEvidence && upper.large * kEvidence <= lower.large)
    return TokenWidth::UInt32;
  if (upper.large >= kEvidence && upper.large * 2 >= lower.large && upper.sum * 4 >= lower.sum)
    return TokenWidth::UInt16;
  return std::nullopt;
}

} // namespace

bool hasLlmcHeader(const InputFile &file) {
  const int32_t magic = llmcHeaderOf(file).magic;
  return magic == kGpt2Magic || magic == kLlama3Magic || magic == kQuizMagic;
}

StoredTensor openBin(const std::shared_ptr<const InputFile> &file, std::optional<TokenWidth> width,
                     int64_t vocabulary) {
  if (hasLlmcHeader(*file))
    return openLlmc(file);
  if (file->size() == 0)
    throw Error(std::format("{} is empty; leave it out", file->path().string()));
  if (!width && vocabulary > 0)
    width = widthShownBy(*file, vocabulary);
  if (!width)
    throw Error(std::format("{} has no header, and its {} bytes do not show how wide its tokens "
                            "are; give --token-dtype uint16 or --token-dtype uint32",
                            file->path().string(), file->size()));
  const c10::ScalarType dtype = *width == TokenWidth::UInt16 ? c10::kUInt16 : c10::kUInt32;
  const uint64_t bytes = c10::elementSize(dtype);
  if (file->size() % bytes != 0)
    throw Error(std::format("{} is truncated: its {} bytes are no whole number of uint{} tokens; "
                            "write it again, or correct --token-dtype",
                            file->path().string(), file->size(), 8 * bytes));
  return {{"tokens", dtype, {static_cast<int64_t>(file->size() / bytes)}}, file, 0};
}

} // namespace hp
