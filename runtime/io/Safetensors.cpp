#include "runtime/io/Safetensors.h"

#include "runtime/Error.h"
#include "runtime/Text.h"
#include "runtime/io/Json.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <format>

namespace hp {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors and plans are");

/// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
/// The root, a tensor, and its shape.
constexpr int kMaxNesting = 3;
constexpr size_t kMaxStoredDimensions = 64;
constexpr int64_t kConversionElements = 1 << 18;

constexpr std::pair<std::string_view, c10::ScalarType> kDTypes[] = {
    {"F32", c10::kFloat},
    {"F64", c10::kDouble},
    {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"F8_E4M3", c10::kFloat8_e4m3fn},
    {"F8_E5M2", c10::kFloat8_e5m2},
    {"C64", c10::kComplexFloat},
    {"I64", c10::kLong},
    {"I32", c10::kInt},
    {"I16", c10::kShort},
    {"I8", c10::kChar},
    {"U64", c10::kUInt64},
    {"U32", c10::kUInt32},
    {"U16", c10::kUInt16},
    {"U8", c10::kByte},
    {"BOOL", c10::kBool},
};

[[noreturn]] void refuse(const InputFile &file, const std::string &flaw) {
  throw Error(std::format("{} is not a valid safetensors file: {}; copy or write it again",
                          file.path().string(), printable(flaw)));
}

std::optional<std::vector<int64_t>> sizesIn(const nlohmann::json &entry, const char *key) {
  if (!entry.contains(key) || !entry[key].is_array())
    return std::nullopt;
  std::vector<int64_t> sizes;
  for (const nlohmann::json &item : entry[key]) {
    if (!item.is_number_unsigned() || item.get<int64_t>() < 0)
      return std::nullopt;
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

StoredTensor parseEntry(const std::string &name, const nlohmann::json &entry,
                        const std::shared_ptr<const InputFile> &file, uint64_t dataStart) {
  std::optional<Shape> shape = sizesIn(entry, "shape"), range = sizesIn(entry, "data_offsets");
  if (!shape || !range || range->size() != 2 || !entry.contains("dtype") ||
      !entry["dtype"].is_string())
    refuse(*file, std::format("'{}' lacks a dtype, a shape or offsets", name));
  auto dtype = entry["dtype"].get<std::string>();
  const auto *known = std::ranges::find(kDTypes, dtype, [](const auto &row) { return row.first; });
  if (known == std::end(kDTypes))
    refuse(*file, std::format("'{}' has the unknown dtype {}", name, dtype));

  if (shape->size() > kMaxStoredDimensions)
    refuse(*file, std::format("'{}' has {} dimensions, but the most is {}", name, shape->size(),
                              kMaxStoredDimensions));
  // An empty dimension must not hide an overflow in the strides of the others.
  auto bytes = static_cast<int64_t>(c10::elementSize(known->second));
  for (int64_t size : *shape)
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      refuse(*file, std::format("'{}' has the impossible shape {}", name, formatShape(*shape)));
  if (std::ranges::count(*shape, 0) != 0)
    bytes = 0;
  int64_t begin = range->front(), end = range->back();
  if (end - begin != bytes)
    refuse(*file,
           std::format("'{}' takes {} bytes, but its offsets span {}", name, bytes, end - begin));
  if (dataStart + end > file->size())
    refuse(*file, std::format("it is truncated: '{}' ends at byte {} of {}", name, dataStart + end,
                              file->size()));
  return {{name, known->second, std::move(*shape)}, file, dataStart + begin};
}

/// The format has each byte after the header belong to exactly one tensor.
void checkTiling(const StoredTensors &tensors, const InputFile &file, uint64_t dataStart) {
  std::vector<const StoredTensor *> order;
  for (const auto &[name, tensor] : tensors)
    if (tensor.bytes() != 0)
      order.push_back(&tensor);
  std::ranges::stable_sort(order, {}, &StoredTensor::offset);
  uint64_t end = dataStart;
  auto checkNoGapBefore = [&](uint64_t next) {
    if (next > end)
      refuse(file, std::format("no tensor has the {} bytes from byte {} on", next - end, end));
  };
  for (size_t i = 0; i < order.size(); ++i) {
    if (order[i]->offset < end)
      refuse(file, std::format("'{}' overlaps '{}'", order[i - 1]->name, order[i]->name));
    checkNoGapBefore(order[i]->offset);
    end += order[i]->bytes();
  }
  checkNoGapBefore(file.size());
}

} // namespace

int64_t TensorInfo::elements() const { return c10::multiply_integers(shape); }

int64_t TensorInfo::bytes() const {
  return elements() * static_cast<int64_t>(c10::elementSize(dtype));
}

std::string TensorInfo::str() const {
  return std::format("{} {}", c10::getDtypeNames(dtype).first, formatShape(shape));
}

bool StoredTensor::convertsTo(c10::ScalarType wanted) const {
  if (dtype == wanted)
    return true;
  // 8-bit floats mean nothing without the scales that are stored beside them.
  if (c10::isFloatingType(dtype))
    return c10::isFloatingType(wanted) && c10::elementSize(dtype) > 1;
  if (!c10::isIntegralType(dtype, /*includeBool=*/true) || !c10::isIntegralType(wanted, false))
    return false;
  return dtype == c10::kBool || c10::elementSize(dtype) < c10::elementSize(wanted);
}

void StoredTensor::read(int64_t first, int64_t count, c10::ScalarType wanted, void *into) const {
  size_t width = c10::elementSize(dtype);
  if (wanted == dtype)
    return file->read(offset + first * width, into, count * width);
  std::vector<char> raw(std::min(count, kConversionElements) * width);
  for (int64_t done = 0; done < count; done += kConversionElements) {
    int64_t now = std::min(count - done, kConversionElements);
    file->read(offset + (first + done) * width, raw.data(), now * width);
    at::from_blob(static_cast<char *>(into) + done * c10::elementSize(wanted), {now}, wanted)
        .copy_(at::from_blob(raw.data(), {now}, dtype));
  }
}

StoredTensors openSafetensors(const std::filesystem::path &path) {
  auto file = std::make_shared<const InputFile>(path);
  uint64_t headerBytes = 0;
  if (file->size() < sizeof headerBytes)
    refuse(*file, std::format("it has only {} bytes", file->size()));
  file->read(0, &headerBytes, sizeof headerBytes);
  if (headerBytes > std::min(kMaxHeaderBytes, file->size() - sizeof headerBytes))
    refuse(*file,
           std::format("it has {} bytes, and claims a header of {}", file->size(), headerBytes));
  std::string text(headerBytes, '\0');
  file->read(sizeof headerBytes, text.data(), headerBytes);

  nlohmann::json header;
  try {
    header = parseJson(text, kMaxNesting);
  } catch (const Error &flaw) {
    refuse(*file, std::format("in its header, {}", flaw.what()));
  }
  if (!header.is_object())
    refuse(*file, "its header is not a JSON object");
  StoredTensors tensors;
  for (const auto &[name, entry] : header.items())
    if (name != "__metadata__")
      tensors.emplace(name, parseEntry(name, entry, file, sizeof headerBytes + headerBytes));
  checkTiling(tensors, *file, sizeof headerBytes + headerBytes);
  return tensors;
}

std::string safetensorsHeader(const std::vector<TensorInfo> &tensors) {
  // transformers opens only files that name their framework.
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const TensorInfo &tensor : tensors) {
    const auto *known =
        std::ranges::find(kDTypes, tensor.dtype, [](const auto &row) { return row.second; });
    if (known == std::end(kDTypes))
      throw Error(
          std::format("safetensors cannot hold '{}', which is {}", tensor.name, tensor.str()));
    header[tensor.name] = {{"dtype", known->first},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes()}}};
    offset += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  auto length = std::bit_cast<std::array<char, 8>>(static_cast<uint64_t>(text.size()));
  return std::string(length.begin(), length.end()) + text;
}

} // namespace hp
