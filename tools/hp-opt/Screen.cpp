#include "tools/hp-opt/Screen.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <format>

namespace hp {
namespace {

/// MLIR makes room for as many results as a use such as `%0#7` implies.
constexpr size_t kMaxResultDigits = 5;
/// Longer numbers take quadratic time. Large constants are strings.
constexpr size_t kMaxWordBytes = 4096;

bool isInWord(unsigned char letter) {
  return std::isalnum(letter) || letter == '_' || letter == '.' || letter == '$';
}

class Screener {
public:
  explicit Screener(std::string_view text) : rest(text) {}

  Screening run() {
    while (!rest.empty() && result.flaw.empty()) {
      if (rest.starts_with("//"))
        skip(rest.find_first_of("\n\r"));
      else if (rest.starts_with("->"))
        skip(2);
      else if (rest.starts_with('"'))
        skipString();
      else if (isInWord(rest.front()))
        takeWord();
      else
        takeSign();
    }
    return result;
  }

private:
  void skip(size_t bytes) { rest.remove_prefix(std::min(bytes, rest.size())); }

  std::string_view nextWord() const {
    return rest.substr(0, std::ranges::find_if_not(rest, isInWord) - rest.begin());
  }

  /// The parser stops at one that is not closed in its line.
  void skipString() {
    size_t end = 1;
    while (end < rest.size() && rest[end] != '"' && rest[end] != '\n')
      end += rest[end] == '\\' ? 2 : 1;
    skip(end < rest.size() && rest[end] == '"' ? end + 1 : end);
  }

  void takeWord() {
    const std::string_view word = nextWord();
    skip(word.size());
    if (word.size() > kMaxWordBytes)
      result.flaw = std::format("a name or number has more than {} characters", kMaxWordBytes);
    // Their expressions nest without brackets.
    if (word == "affine_map" || word == "affine_set")
      result.flaw = std::format("HyperPlan's IR has no {}", word);
    if (word == "hp.version") {
      skip(rest.find_first_not_of(" ="));
      std::from_chars(rest.data(), rest.data() + rest.size(), result.version);
    }
  }

  void takeSign() {
    const auto sign = static_cast<unsigned char>(rest.front());
    skip(1);
    auto isAnyOf = [&](std::string_view signs) {
      return signs.find(static_cast<char>(sign)) != std::string_view::npos;
    };
    if (sign == '\n')
      ++result.line;
    else if (isAnyOf("([{<") && ++depth > kMaxIrNesting)
      result.flaw = std::format("brackets nest more than {} deep", kMaxIrNesting);
    else if (isAnyOf(")]}>"))
      depth = std::max(depth - 1, 0);
    else if (sign == '#' && !rest.empty() && rest.front() >= '0' && rest.front() <= '9' &&
             nextWord().size() > kMaxResultDigits)
      result.flaw = std::format("the number of a result has more than {} digits", kMaxResultDigits);
    else if (!std::isprint(sign) && !std::isspace(sign))
      result.flaw = std::format("the byte 0x{:02x} does not belong in the text of IR", sign);
  }

  std::string_view rest;
  int depth = 0;
  Screening result;
};

} // namespace

Screening screenIr(std::string_view text) { return Screener(text).run(); }

} // namespace hp
