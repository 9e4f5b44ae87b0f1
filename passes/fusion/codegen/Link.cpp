#include "passes/fusion/codegen/Link.h"

#include "llvm/BinaryFormat/ELF.h"
#include "llvm/Support/MathExtras.h"

#include <cstring>
#include <vector>

namespace hp::fusion {

namespace elf = llvm::ELF;

static constexpr uint64_t kImageAlignment = 64;

template <typename Record>
static std::vector<Record> recordsAt(std::string_view object, uint64_t offset, uint64_t bytes) {
  std::vector<Record> records(bytes / sizeof(Record));
  object.copy(reinterpret_cast<char *>(records.data()), records.size() * sizeof(Record), offset);
  return records;
}

std::optional<Image> linkAlone(std::string_view object) {
  elf::Elf64_Ehdr header = recordsAt<elf::Elf64_Ehdr>(object, 0, sizeof(header)).front();
  auto sections =
      recordsAt<elf::Elf64_Shdr>(object, header.e_shoff, header.e_shnum * sizeof(elf::Elf64_Shdr));

  Image image;
  std::vector<std::optional<uint64_t>> places(sections.size());
  std::vector<elf::Elf64_Sym> symbols;
  for (size_t number = 0; number < sections.size(); ++number) {
    const elf::Elf64_Shdr &section = sections[number];
    if (section.sh_type == elf::SHT_SYMTAB)
      symbols = recordsAt<elf::Elf64_Sym>(object, section.sh_offset, section.sh_size);
    if (section.sh_type != elf::SHT_PROGBITS || !(section.sh_flags & elf::SHF_ALLOC))
      continue;
    if ((section.sh_flags & elf::SHF_WRITE) || section.sh_addralign > kImageAlignment)
      return std::nullopt;
    image.bytes.resize(llvm::alignTo(image.bytes.size(), kImageAlignment));
    places[number] = image.bytes.size();
    image.bytes += object.substr(section.sh_offset, section.sh_size);
  }

  auto placeOf = [&](const elf::Elf64_Sym &symbol) -> std::optional<uint64_t> {
    if (symbol.st_shndx >= places.size() || !places[symbol.st_shndx])
      return std::nullopt;
    return *places[symbol.st_shndx] + symbol.st_value;
  };
  for (const elf::Elf64_Shdr &section : sections) {
    if (section.sh_type != elf::SHT_RELA || !places[section.sh_info])
      continue;
    for (const auto &fix : recordsAt<elf::Elf64_Rela>(object, section.sh_offset, section.sh_size)) {
      std::optional<uint64_t> target = placeOf(symbols[fix.getSymbol()]);
      if (!target || fix.getType() != elf::R_X86_64_PC32)
        return std::nullopt;
      uint64_t place = *places[section.sh_info] + fix.r_offset;
      auto distance = static_cast<uint32_t>(*target + fix.r_addend - place);
      std::memcpy(&image.bytes[place], &distance, sizeof(distance));
    }
  }
  for (const elf::Elf64_Sym &symbol : symbols) {
    std::optional<uint64_t> place = placeOf(symbol);
    if (place && symbol.getType() == elf::STT_FUNC) {
      image.entry = *place;
      return image;
    }
  }
  return std::nullopt;
}

} // namespace hp::fusion
