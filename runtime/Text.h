// Numbers and lists as messages show them.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hp {

/// "[8, 16]"
std::string formatShape(std::span<const int64_t> shape);
/// "1.5 GiB"
std::string formatBytes(double bytes);
/// "1:02:03", or "2:03" below an hour.
std::string formatDuration(double seconds);
/// Joins the first few items, and counts the rest.
std::string formatList(const std::vector<std::string> &items, const std::string &separator = ", ");
/// For text from a file that may be corrupt: cut to a few lines, and without control characters.
std::string printable(std::string_view text);

} // namespace hp
