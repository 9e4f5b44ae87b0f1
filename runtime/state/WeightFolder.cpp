#include "runtime/state/WeightFolder.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/io/Json.h"

#include <nlohmann/json.hpp>

#include <fnmatch.h>

#include <algorithm>
#include <format>

namespace fs = std::filesystem;

namespace hp {
namespace {

constexpr uint64_t kMaxIndexBytes = uint64_t{64} << 20;
/// The map needs 2. The rest is for other writers' metadata.
constexpr int kMaxIndexNesting = 8;

bool isPlainFileName(const std::string &name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

} // namespace

std::string shardFileName(size_t number, size_t count) {
  return std::format("model-{:05}-of-{:05}.safetensors", number, count);
}

bool isShardFileName(const std::string &name) {
  std::string shape = name;
  std::ranges::replace_if(shape, [](char c) { return c >= '0' && c <= '9'; }, '0');
  return shape == shardFileName(0, 0);
}

WeightIndex readWeightIndex(const fs::path &path) {
  const nlohmann::json root = readJson(path, kMaxIndexBytes, kMaxIndexNesting);
  auto refusal = [&](const std::string &flaw) {
    return Error(std::format("{} is not a valid index: {}; copy or save the weights again",
                             path.string(), flaw));
  };
  auto map = root.find("weight_map");
  if (map == root.end() || !map->is_object() || map->empty())
    throw refusal("it has no \"weight_map\" of tensors to files");
  WeightIndex index;
  for (const auto &[tensor, file] : map->items()) {
    if (!file.is_string())
      throw refusal(std::format("it names no file for '{}'", printable(tensor)));
    if (!isPlainFileName(file.get<std::string>()))
      throw refusal(std::format("it places '{}' in '{}', which is not a file of its own folder",
                                printable(tensor), printable(file.get<std::string>())));
    index.emplace(tensor, file.get<std::string>());
  }
  return index;
}

std::string formatWeightIndex(const WeightIndex &index, int64_t totalBytes) {
  nlohmann::json root;
  root["metadata"]["total_size"] = totalBytes;
  root["weight_map"] = index;
  return root.dump(2) + "\n";
}

std::vector<fs::path> filesIn(const fs::path &folder, std::initializer_list<const char *> globs) {
  std::error_code failure;
  fs::directory_iterator entries(folder, failure);
  if (failure)
    throw Error(std::format("cannot read {}: {}", folder.string(), failure.message()));
  std::vector<fs::path> files;
  for (const fs::directory_entry &entry : entries) {
    fs::path name = entry.path().filename();
    auto matches = [&](const char *glob) { return ::fnmatch(glob, name.c_str(), FNM_PERIOD) == 0; };
    if (std::ranges::any_of(globs, matches) && entry.is_regular_file(failure))
      files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

std::vector<fs::path> modelFilesIn(const fs::path &folder) {
  std::error_code ignored;
  if (!fs::is_directory(folder, ignored))
    return {};
  return filesIn(folder, {"*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.model",
                          "*.tiktoken", "*.spm", "special_tokens_map.json", "added_tokens.json",
                          "normalizer.json", "chat_template.*"});
}

} // namespace hp
