#include "runtime/data/Npy.h"

#include "runtime/Error.h"
#include "runtime/Text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <format>
#include <utility>

namespace hp {
namespace {

/// All that version 1 can hold. Only arrays of records need more.
constexpr uint32_t kMaxNpyHeaderBytes = 65535;
constexpr int kNewestNpyVersion = 3;

constexpr std::pair<std::string_view, c10::ScalarType> kNpyTypes[] = {
    {"b1", c10::kBool},   {"i1", c10::kChar}, {"i2", c10::kShort},  {"i4", c10::kInt},
    {"i8", c10::kLong},   {"u1", c10::kByte}, {"u2", c10::kUInt16}, {"u4", c10::kUInt32},
    {"u8", c10::kUInt64}, {"f2", c10::kHalf}, {"f4", c10::kFloat},  {"f8", c10::kDouble},
};

/// As in "{'descr': '<u2', 'fortran_order': False, 'shape': (3, 4), }", with keys in any order.
class NpyHeader {
public:
  explicit NpyHeader(const InputFile &file) : file(file) {
    std::array<char, 8> start{};
    take(start.data(), start.size());
    if (!std::string_view(start.data(), start.size()).starts_with(kNpyMagic))
      refuse("it does not begin as one does");
    const int version = static_cast<uint8_t>(start[kNpyMagic.size()]);
    if (version < 1 || version > kNewestNpyVersion)
      refuse(std::format("it has format version {}, and this release reads 1 to {}", version,
                         kNewestNpyVersion));
    uint32_t length = 0;
    take(&length, version == 1 ? 2 : 4);
    if (length > kMaxNpyHeaderBytes)
      refuse(std::format("it claims a header of {} bytes, and the limit is {}", length,
                         kMaxNpyHeaderBytes));
    text.resize(length);
    take(text.data(), length);
  }

  [[noreturn]] void refuse(const std::string &flaw) const {
    throw Error(std::format("cannot read {} as a .npy file: {}", file.path().string(), flaw));
  }

  uint64_t end() const { return consumed; }
  bool isColumnMajor() const { return !valueOf("fortran_order").starts_with("False"); }

  c10::ScalarType dtype() const {
    const std::string_view value = valueOf("descr");
    for (const auto &[code, type] : kNpyTypes) {
      if (value.size() < 5 || value.substr(2, 2) != code || value[4] != value[0])
        continue;
      if (value[1] == '>' && c10::elementSize(type) > 1)
        refuse(std::format("its numbers are big-endian; save array.astype('<{}')", code));
      return type;
    }
    refuse("its elements are not plain integers or floats; join rows of different lengths with "
           "numpy.concatenate");
  }

  Shape shape() const {
    std::string_view rest = valueOf("shape");
    Shape sizes;
    // Python 2 wrote an L after a long integer.
    for (rest = skip(rest, "( "); !rest.starts_with(')'); rest = skip(rest, "L, ")) {
      auto [next, failure] = std::from_chars(rest.begin(), rest.end(), sizes.emplace_back());
      if (failure != std::errc() || sizes.back() < 0)
        refuse("its shape is not a tuple of sizes");
      rest = {next, rest.end()};
    }
    return sizes;
  }

private:
  static std::string_view skip(std::string_view from, std::string_view characters) {
    return from.substr(std::min(from.find_first_not_of(characters), from.size()));
  }

  void take(void *into, size_t bytes) {
    if (consumed + bytes > file.size())
      refuse(std::format("it is truncated within its header, at byte {}", file.size()));
    file.read(consumed, into, bytes);
    consumed += bytes;
  }

  /// The header from that value on.
  std::string_view valueOf(std::string_view key) const {
    const size_t colon = text.find(':', text.find(key));
    if (colon == std::string::npos)
      refuse(std::format("its header has no '{}'", key));
    return skip(std::string_view(text).substr(colon), ": ");
  }

  const InputFile &file;
  uint64_t consumed = 0;
  std::string text;
};

} // namespace

StoredTensor openNpy(const std::shared_ptr<const InputFile> &file) {
  const NpyHeader header(*file);
  StoredTensor array{{file->path().stem(), header.dtype(), header.shape()}, file, header.end()};
  if (header.isColumnMajor() && array.shape.size() > 1)
    header.refuse("it is in Fortran's order; save numpy.ascontiguousarray(array)");
  auto bytes = static_cast<int64_t>(c10::elementSize(array.dtype));
  for (int64_t size : array.shape)
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      header.refuse(std::format("it has the impossible shape {}", formatShape(array.shape)));
  if (std::ranges::count(array.shape, 0) != 0)
    bytes = 0;
  // Bytes to spare are usually further arrays, from saving to one open file again and again.
  if (const uint64_t held = file->size() - header.end(); held != static_cast<uint64_t>(bytes))
    header.refuse(
        std::format("{}: {} takes {} bytes, but {} follow the header",
                    std::cmp_less(held, bytes) ? "it is truncated" : "it holds more than one array",
                    array.str(), bytes, held));
  return array;
}

} // namespace hp
