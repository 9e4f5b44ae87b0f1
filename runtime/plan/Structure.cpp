#include "runtime/plan/Structure.h"

#include "runtime/plan/Limits.h"
#include "runtime/plan/Plan_generated.h"
#include "runtime/plan/embedded/Plan_bfbs_generated.h"

#include <flatbuffers/reflection.h>

#include <cstring>
#include <format>
#include <stdexcept>

namespace hp::plan {
namespace {

using flatbuffers::soffset_t;
using flatbuffers::uoffset_t;
using flatbuffers::voffset_t;

/// A FlatBuffer that has not been verified. Positions count from its start.
class RawBuffer {
public:
  explicit RawBuffer(std::span<const uint8_t> bytes) : bytes(bytes) {}

  template <typename Number>
  Number read(uint64_t position) const {
    if (position > bytes.size() || bytes.size() - position < sizeof(Number))
      throw std::invalid_argument(
          std::format("it refers to byte {}, but has only {}", position, bytes.size()));
    Number number{};
    std::memcpy(&number, bytes.data() + position, sizeof number);
    return number;
  }

  uint64_t follow(uint64_t position) const { return position + read<uoffset_t>(position); }

  /// The position of the field whose entry in the vtable is at `slot`; 0 if it is absent.
  uint64_t fieldOf(uint64_t table, uint64_t slot) const {
    const uint64_t vtable = table - read<soffset_t>(table);
    const voffset_t offset = slot < read<voffset_t>(vtable) ? read<voffset_t>(vtable + slot) : 0;
    return offset == 0 ? 0 : table + offset;
  }

private:
  std::span<const uint8_t> bytes;
};

/// Any number of offsets may lead to one table, vector or string. Unpacking copies it for each, and
/// the verifier walks it for each, so a megabyte could take hours and terabytes. This walk counts
/// the bytes that it reaches, and stops once they are more than there are. It goes by the schema,
/// so that it misses no field that is added later.
class Census {
public:
  explicit Census(std::span<const uint8_t> bytes) : buffer(bytes), unspent(bytes.size()) {}

  void run() { visitTable(buffer.follow(0), *schema.root_table(), 1); }

private:
  void spend(uint64_t bytes) {
    if (bytes > unspent)
      throw std::invalid_argument("its tables, lists and strings add up to more bytes than it has");
    unspent -= bytes;
  }

  const reflection::Object &objectOf(const reflection::Type &type) const {
    return *schema.objects()->Get(type.index());
  }

  void visitTable(uint64_t table, const reflection::Object &object, int depth) {
    if (depth > kMaxTableNesting)
      throw std::invalid_argument(std::format("it nests more than {} deep", kMaxTableNesting));
    if (++tables > kMaxTables)
      throw std::invalid_argument(std::format("it has more than {} tables", kMaxTables));
    spend(sizeof(soffset_t));
    for (const reflection::Field *field : *object.fields())
      if (const uint64_t position = buffer.fieldOf(table, field->offset()))
        visitField(table, position, *field, depth);
  }

  void visitField(uint64_t table, uint64_t position, const reflection::Field &field, int depth) {
    const reflection::Type &type = *field.type();
    if (type.base_type() == reflection::Vector)
      return visitVector(buffer.follow(position), type, depth);
    if (type.base_type() != reflection::Union)
      return visitItem(position, type.base_type(), type, depth);
    // A union's tag is the field before it.
    const uint64_t tagAt = buffer.fieldOf(table, field.offset() - sizeof(voffset_t));
    const int64_t tag = tagAt == 0 ? 0 : buffer.read<uint8_t>(tagAt);
    const reflection::EnumVal *member =
        schema.enums()->Get(type.index())->values()->LookupByKey(tag);
    if (tag == 0 || !member)
      throw std::invalid_argument(
          std::format("a field '{}' is of the unknown kind {}", field.name()->str(), tag));
    visitItem(position, reflection::Obj, *member->union_type(), depth);
  }

  bool isOffset(reflection::BaseType kind, const reflection::Type &type) const {
    return kind == reflection::String || (kind == reflection::Obj && !objectOf(type).is_struct());
  }

  /// A field, or an element of a vector.
  void visitItem(uint64_t position, reflection::BaseType kind, const reflection::Type &type,
                 int depth) {
    if (kind == reflection::String)
      spend(sizeof(uoffset_t) + buffer.read<uoffset_t>(buffer.follow(position)));
    else if (isOffset(kind, type))
      visitTable(buffer.follow(position), objectOf(type), depth + 1);
  }

  void visitVector(uint64_t vector, const reflection::Type &type, int depth) {
    const uint64_t count = buffer.read<uoffset_t>(vector), first = vector + sizeof(uoffset_t);
    const uint64_t width = flatbuffers::GetTypeSizeInline(type.element(), type.index(), schema);
    spend(sizeof(uoffset_t) + count * width);
    // The verifier looks only at the alignment of the count.
    const bool ofStructs = type.element() == reflection::Obj && objectOf(type).is_struct();
    if (count != 0 && first % (ofStructs ? objectOf(type).minalign() : width) != 0)
      throw std::invalid_argument(std::format("the list at byte {} is misaligned", vector));
    if (isOffset(type.element(), type))
      for (uint64_t i = 0; i < count; ++i)
        visitItem(first + i * width, type.element(), type, depth);
  }

  const reflection::Schema &schema = *reflection::GetSchema(PlanBinarySchema::data());
  RawBuffer buffer;
  uint64_t unspent;
  int64_t tables = 0;
};

} // namespace

uint32_t versionOf(std::span<const uint8_t> bytes) {
  RawBuffer buffer(bytes);
  const uint64_t position = buffer.fieldOf(buffer.follow(0), Plan::VT_VERSION);
  return position == 0 ? 0 : buffer.read<uint32_t>(position);
}

void checkStructure(std::span<const uint8_t> bytes) {
  Census(bytes).run();
  flatbuffers::Verifier::Options limits;
  limits.max_tables = kMaxTables;
  flatbuffers::Verifier verifier(bytes.data(), bytes.size(), limits);
  if (!VerifyPlanBuffer(verifier))
    throw std::invalid_argument("a field is missing, misaligned or out of bounds");
}

} // namespace hp::plan
