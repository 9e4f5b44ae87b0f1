// JSON from files that may be corrupt.

#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace hp {

/// `maxNesting` counts the arrays and objects that are open at once: `{"a": [1]}` needs 2. Throws
/// hp::Error if there are more, if an object has a key twice, if there are millions of values, or
/// if `text` is not JSON. The message, such as "the JSON has the key 'a' twice", names no file.
nlohmann::json parseJson(std::string_view text, int maxNesting);
/// Likewise for a whole file, which the message names.
nlohmann::json readJson(const std::filesystem::path &path, uint64_t maxBytes, int maxNesting);

} // namespace hp
