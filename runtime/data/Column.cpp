#include "runtime/data/Column.h"

#include "runtime/Error.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <utility>

namespace hp {
namespace {

constexpr int64_t kBlockElements = 2048;

bool isInteger(c10::ScalarType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/true); }

/// Calls `visit` with a zero of the C++ type. A bool is stored as a byte.
template <typename Visitor>
void withInteger(c10::ScalarType dtype, const Visitor &visit) {
  switch (dtype) {
  case c10::kChar:
    return visit(int8_t{});
  case c10::kShort:
    return visit(int16_t{});
  case c10::kInt:
    return visit(int32_t{});
  case c10::kLong:
    return visit(int64_t{});
  case c10::kUInt16:
    return visit(uint16_t{});
  case c10::kUInt32:
    return visit(uint32_t{});
  case c10::kUInt64:
    return visit(uint64_t{});
  default:
    return visit(uint8_t{});
  }
}

template <typename Visitor>
void withFloat(c10::ScalarType dtype, const Visitor &visit) {
  switch (dtype) {
  case c10::kHalf:
    return visit(c10::Half());
  case c10::kBFloat16:
    return visit(c10::BFloat16());
  case c10::kFloat:
    return visit(float{});
  default:
    return visit(double{});
  }
}

/// Consecutive elements of a column, few enough to be converted on the stack.
class Block {
public:
  Block(const Column &column, int64_t sample, int64_t within, int64_t count)
      : column(column), sample(sample), within(within), count(count) {}

  void readIntegers(void *into) const {
    std::array<int64_t, kBlockElements> wide;
    withInteger(column.stored.dtype, [&]<typename Stored>(Stored) {
      const std::array<Stored, kBlockElements> raw = load<Stored>();
      for (int64_t index = 0; index < count; ++index) {
        if (!std::in_range<int64_t>(raw[index]))
          refuseWidth(index, std::to_string(raw[index]));
        wide[index] = static_cast<int64_t>(raw[index]);
      }
    });
    for (const plan::Vocabulary &vocabulary : column.vocabularies)
      check(wide, vocabulary);
    const bool isBool = column.batch.dtype == c10::kBool;
    withInteger(column.batch.dtype, [&]<typename Wanted>(Wanted) {
      for (int64_t index = 0; index < count; ++index) {
        if (!std::in_range<Wanted>(wide[index]) || (isBool && wide[index] > 1))
          refuseWidth(index, std::to_string(wide[index]));
        static_cast<Wanted *>(into)[index] = static_cast<Wanted>(wide[index]);
      }
    });
  }

  void readFloats(void *into) const {
    std::array<double, kBlockElements> wide;
    withFloat(column.stored.dtype, [&]<typename Stored>(Stored) {
      std::copy_n(load<Stored>().begin(), count, wide.begin());
    });
    withFloat(column.batch.dtype, [&]<typename Wanted>(Wanted) {
      for (int64_t index = 0; index < count; ++index) {
        const auto narrow = static_cast<Wanted>(wide[index]);
        if (std::isinf(static_cast<double>(narrow)) && !std::isinf(wide[index]))
          refuseWidth(index, std::format("{}", wide[index]));
        static_cast<Wanted *>(into)[index] = narrow;
      }
    });
  }

private:
  int64_t start() const { return column.first + sample * column.stride + within; }

  template <typename Stored>
  std::array<Stored, kBlockElements> load() const {
    std::array<Stored, kBlockElements> raw;
    column.stored.file->read(column.stored.offset + start() * sizeof(Stored), raw.data(),
                             count * sizeof(Stored));
    return raw;
  }

  void check(const std::array<int64_t, kBlockElements> &values,
             const plan::Vocabulary &vocabulary) const {
    for (int64_t index = 0; index < count; ++index) {
      const int64_t value = values[index];
      if ((value >= 0 && value < vocabulary.size()) || value == vocabulary.ignored())
        continue;
      if (const int64_t position = (within + index) % column.rowElements;
          position < vocabulary.first() || position >= vocabulary.end())
        continue;
      throw Error(std::format(
          "{}, but the model's vocabulary has {} entries, from 0{}; correct the data, or make it "
          "with the model's own tokenizer",
          describe(index, std::to_string(value)), vocabulary.size(),
          vocabulary.ignored() == 0 ? ""
                                    : std::format(", and it ignores {}", vocabulary.ignored())));
    }
  }

  [[noreturn]] void refuseWidth(int64_t index, const std::string &value) const {
    throw Error(std::format("{}, which does not fit the model's {}; correct the data, or export "
                            "the model with a wider input",
                            describe(index, value), c10::getDtypeNames(column.batch.dtype).first));
  }

  std::string describe(int64_t index, const std::string &value) const {
    const int64_t element = sample * column.sampleElements + within + index;
    return std::format(
        "{}: row {} of '{}' has {} at position {}{}", column.stored.file->path().string(),
        element / column.rowElements, column.batch.name, value, element % column.rowElements,
        column.isTokenStream ? std::format(" (token {} of the file)", start() + index) : "");
  }

  const Column &column;
  int64_t sample, within, count;
};

} // namespace

bool feeds(const StoredTensor &stored, c10::ScalarType wanted) {
  // 8-bit floats mean nothing without the scales that are stored beside them.
  auto isFloat = [](c10::ScalarType dtype) {
    return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
  };
  return stored.dtype == wanted || (isInteger(stored.dtype) && isInteger(wanted)) ||
         (isFloat(stored.dtype) && isFloat(wanted));
}

bool Column::checksIntegers() const {
  return stored.file && isInteger(batch.dtype) &&
         (stored.dtype != batch.dtype || !vocabularies.empty());
}

void Column::read(int64_t sample, int64_t within, int64_t count, void *into) const {
  const size_t width = c10::elementSize(batch.dtype);
  if (!stored.file) {
    auto fill = [&]<typename Wanted>(Wanted) {
      std::fill_n(static_cast<Wanted *>(into), count, Wanted(1));
    };
    return isInteger(batch.dtype) ? withInteger(batch.dtype, fill) : withFloat(batch.dtype, fill);
  }
  if (stored.dtype == batch.dtype && !checksIntegers())
    return stored.file->read(stored.offset + (first + sample * stride + within) * width, into,
                             count * width);
  for (int64_t done = 0; done < count; done += kBlockElements) {
    const Block block(*this, sample, within + done, std::min(count - done, kBlockElements));
    void *next = static_cast<std::byte *>(into) + done * width;
    if (isInteger(batch.dtype))
      block.readIntegers(next);
    else
      block.readFloats(next);
  }
}

} // namespace hp
