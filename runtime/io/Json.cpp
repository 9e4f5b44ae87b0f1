#include "runtime/io/Json.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/io/File.h"

#include <nlohmann/json.hpp>

#include <format>
#include <set>
#include <utility>

namespace hp {
namespace {

/// A value of two characters can take 80 bytes in memory, so the text's size is no bound on that.
constexpr int64_t kMaxJsonValues = int64_t{1} << 23;

/// Goes through the text before anything is built from it. The parser's own filter could do that
/// in one pass, but takes quadratic time for an object of objects.
class JsonScreen final : public nlohmann::json::json_sax_t {
public:
  explicit JsonScreen(int maxNesting) : maxNesting(maxNesting) {}

  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(number_integer_t) override { return count(); }
  bool number_unsigned(number_unsigned_t) override { return count(); }
  bool number_float(number_float_t, const string_t &) override { return count(); }
  bool string(string_t &) override { return count(); }
  bool binary(binary_t &) override { return count(); }
  bool start_object(size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool start_array(size_t) override { return open(); }
  bool end_array() override { return close(); }

  bool key(string_t &name) override {
    if (!keys.back().insert(name).second)
      throw Error(std::format("the JSON has the key '{}' twice", printable(name)));
    return true;
  }

  bool parse_error(size_t position, const std::string &,
                   const nlohmann::json::exception &) override {
    throw Error(std::format("the JSON is cut short or malformed at byte {}", position));
  }

private:
  bool count() {
    if (++values > kMaxJsonValues)
      throw Error(std::format("the JSON has more than {} values", kMaxJsonValues));
    return true;
  }
  bool open() {
    if (std::cmp_greater_equal(keys.size(), maxNesting))
      throw Error(std::format("the JSON nests too deeply: more than {} levels", maxNesting));
    keys.emplace_back();
    return count();
  }
  bool close() {
    keys.pop_back();
    return true;
  }

  int maxNesting;
  int64_t values = 0;
  /// For each open array or object.
  std::vector<std::set<std::string>> keys;
};

} // namespace

nlohmann::json parseJson(std::string_view text, int maxNesting) {
  // The parser would take it for the end, and a torn write often leaves zeros.
  if (size_t zero = text.find('\0'); zero != std::string_view::npos)
    throw Error(std::format("the JSON has a zero at byte {}", zero + 1));
  JsonScreen screen(maxNesting);
  nlohmann::json::sax_parse(text, &screen);
  return nlohmann::json::parse(text);
}

nlohmann::json readJson(const std::filesystem::path &path, uint64_t maxBytes, int maxNesting) {
  InputFile file(path);
  if (file.size() > maxBytes)
    throw Error(std::format("{} has {} bytes, but such a file has at most {}", path.string(),
                            file.size(), maxBytes));
  std::string text(file.size(), '\0');
  file.read(0, text.data(), text.size());
  try {
    return parseJson(text, maxNesting);
  } catch (const Error &flaw) {
    throw Error(std::format("{} is corrupt: {}", path.string(), flaw.what()));
  }
}

} // namespace hp
