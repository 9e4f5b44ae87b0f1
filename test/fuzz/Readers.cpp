// Feeds libFuzzer's inputs to one reader of files, which --reader=NAME chooses. A reader must
// either accept its input, with a result that is safe to use, or throw an hp::Error that names the
// file. Any other exception, and whatever the sanitizers see, is a fault.

#include "runtime/Error.h"
#include "runtime/checkpoint/Manifest.h"
#include "runtime/data/Bin.h"
#include "runtime/data/Npy.h"
#include "runtime/io/Json.h"
#include "runtime/io/Safetensors.h"
#include "runtime/plan/LoadedPlan.h"
#include "runtime/state/Recipe.h"
#include "runtime/state/WeightFolder.h"
#include "tools/hp-opt/Screen.h"

#include <nlohmann/json.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <format>
#include <iostream>

namespace hp::fuzz {
namespace {

void expect(bool holds, std::string_view fault) {
  if (holds)
    return;
  std::cerr << "fault: " << fault << '\n';
  std::abort();
}

/// Calls `read` with the path of a file in memory that holds `bytes`.
template <typename Read>
void withFile(std::string_view bytes, const Read &read) {
  const Descriptor file(::memfd_create("input", MFD_CLOEXEC));
  expect(file && ::write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes),
         "cannot write a file in memory");
  const std::string path = std::format("/proc/self/fd/{}", file.get());
  try {
    read(path);
  } catch (const Error &refusal) {
    const std::string_view message = refusal.what();
    expect(message.find(path) != std::string_view::npos,
           std::format("a refusal does not name the file: {}", message));
  }
}

void expectWithinFile(const StoredTensor &tensor) {
  const uint64_t size = tensor.file->size();
  expect(tensor.bytes() >= 0 && tensor.offset <= size &&
             static_cast<uint64_t>(tensor.bytes()) <= size - tensor.offset,
         "an accepted tensor lies outside its file");
}

void expectBeside(const std::filesystem::path &name) {
  expect(name.has_filename() && !name.has_parent_path() && name != "..",
         "an accepted name leads out of its folder");
}

/// The checksum would stop nearly every input, so they also go past it, as a plan in memory.
void fuzzPlan(std::string_view bytes) {
  withFile(bytes, LoadedPlan::read);
  withFile("", [&](const std::string &name) {
    const LoadedPlan loaded({reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size()}, name);
    const Coordinates last = loaded.mesh().coordinatesOf(loaded.mesh().worldSize() - 1);
    const LoadedStage stage = loaded.stageAt(last);
    for (uint32_t value = 0; value < stage.tables().values.size(); ++value)
      if (const plan::InArenaT *home = stage.tables().values[value]->home.AsInArena())
        expect(home->offset + stage.placementOf(value).localElements(last) *
                                  c10::elementSize(stage.dtypeOf(value)) <=
                   stage.tables().arena_bytes,
               "an accepted value lies outside the arena of the last rank");
  });
}

/// Only our own screen: the parser behind it is MLIR's.
void fuzzIr(std::string_view bytes) {
  expect(screenIr(bytes).line <= std::ranges::count(bytes, '\n') + 1,
         "a line lies beyond the text");
}

/// Also with the header's length mended, so that edits may change that.
void fuzzSafetensors(std::string_view bytes) {
  auto read = [](const std::string &path) {
    for (const auto &[name, tensor] : openSafetensors(path))
      expectWithinFile(tensor);
  };
  withFile(bytes, read);
  const size_t end = bytes.find_first_not_of("} ", bytes.find("}}", sizeof(uint64_t)));
  if (end == std::string_view::npos)
    return;
  std::string mended(bytes);
  const uint64_t length = end - sizeof length;
  std::memcpy(mended.data(), &length, sizeof length);
  withFile(mended, read);
}

/// Also with the checksum mended.
void fuzzManifest(std::string_view bytes) {
  auto read = [](const std::string &path) {
    for (const checkpoint::RankFile &file : checkpoint::Manifest::read(path).files) {
      expectBeside(file.name);
      for (const auto &[name, part] : file.parts)
        expect(part.elements() >= 0, "an accepted part has a negative size");
    }
  };
  withFile(bytes, read);
  withFile(bytes, [&](const std::string &path) {
    nlohmann::json root = readJson(path, bytes.size(), /*maxNesting=*/64);
    if (!root.is_object())
      return;
    root.erase("crc32");
    const std::string contents = root.dump();
    root["crc32"] = checkpoint::checksumOf(std::as_bytes(std::span(contents)));
    withFile(root.dump(), read);
  });
}

void fuzzIndex(std::string_view bytes) {
  withFile(bytes, [](const std::string &path) {
    for (const auto &[tensor, file] : readWeightIndex(path))
      expectBeside(file);
  });
}

/// The steps of one weight in initial-weights.json.
void fuzzRecipe(std::string_view bytes) {
  const TensorInfo weight{"w", c10::kDouble, Shape{6, 8}};
  std::optional<Recipe> recipe;
  try {
    recipe.emplace(parseJson(bytes, /*maxNesting=*/4), weight, StoredTensors(), uint64_t{1});
  } catch (const Error &) {
    return;
  } catch (const nlohmann::json::exception &) {
    return;
  }
  std::vector<double> made(weight.elements());
  recipe->make(0, weight.elements(), reinterpret_cast<std::byte *>(made.data()));
}

void fuzzNpy(std::string_view bytes) {
  withFile(bytes, [](const std::string &path) {
    expectWithinFile(openNpy(std::make_shared<const InputFile>(path)));
  });
}

void fuzzBin(std::string_view bytes) {
  using Width = std::optional<TokenWidth>;
  for (Width width : {Width(), Width(TokenWidth::UInt16), Width(TokenWidth::UInt32)})
    withFile(bytes, [&](const std::string &path) {
      expectWithinFile(openBin(std::make_shared<const InputFile>(path), width, 50257));
    });
}

using Fuzz = void (*)(std::string_view);
constexpr std::pair<std::string_view, Fuzz> kReaders[] = {
    {"plan", fuzzPlan},         {"ir", fuzzIr},       {"safetensors", fuzzSafetensors},
    {"manifest", fuzzManifest}, {"index", fuzzIndex}, {"recipe", fuzzRecipe},
    {"npy", fuzzNpy},           {"bin", fuzzBin}};

Fuzz chosen = nullptr;

} // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer and ASan call these names.

/// The search for leaks needs ptrace, which many containers forbid.
extern "C" const char *__asan_default_options() { return "detect_leaks=0"; }

extern "C" int LLVMFuzzerInitialize(int *argc, char ***argv) {
  const std::span words(*argv, *argc);
  std::string flags;
  for (const auto &[name, reader] : kReaders) {
    // libFuzzer leaves alone the flags with two hyphens.
    const std::string flag = std::format("--reader={}", name);
    if (std::find(words.begin(), words.end(), flag) != words.end())
      chosen = reader;
    flags += " " + flag;
  }
  if (!chosen) {
    std::cerr << "give one of" << flags << '\n';
    std::exit(1);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  chosen({reinterpret_cast<const char *>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)

} // namespace hp::fuzz
