#include "runtime/code/MachineCode.h"

#include "runtime/Error.h"
#include "runtime/Text.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <format>
#include <map>

namespace hp {
namespace {

constexpr size_t kCodeAlignment = 64;

/// A feature counts only if the operating system saves its registers, too.
void requireFeatures([[maybe_unused]] const std::vector<std::string> &features) {
#ifdef __x86_64__
// The built-in takes only literals.
#define HP_FEATURE(name) {name, __builtin_cpu_supports(name) != 0}
  static const std::map<std::string_view, bool> kSupported{
      HP_FEATURE("sse2"),     HP_FEATURE("sse3"),     HP_FEATURE("ssse3"),   HP_FEATURE("sse4.1"),
      HP_FEATURE("sse4.2"),   HP_FEATURE("popcnt"),   HP_FEATURE("avx"),     HP_FEATURE("avx2"),
      HP_FEATURE("fma"),      HP_FEATURE("f16c"),     HP_FEATURE("bmi"),     HP_FEATURE("bmi2"),
      HP_FEATURE("lzcnt"),    HP_FEATURE("movbe"),    HP_FEATURE("avx512f"), HP_FEATURE("avx512cd"),
      HP_FEATURE("avx512bw"), HP_FEATURE("avx512dq"), HP_FEATURE("avx512vl")};
#undef HP_FEATURE
  for (const std::string &feature : features)
    if (auto found = kSupported.find(feature); found == kSupported.end() || !found->second)
      throw Error(std::format("this processor lacks {}", printable(feature)));
#else
  throw Error("this processor is no x86-64");
#endif
}

[[noreturn]] void refuseMapping() {
  throw Error(std::format("this system gives no executable memory ({})", std::strerror(errno)));
}

} // namespace

void MachineCode::Unmap::operator()(std::byte *start) const { ::munmap(start, bytes); }

MachineCode::MachineCode(const plan::PlanT &root) : root(root), mapping(nullptr, Unmap{0}) {
  size_t bytes = 0;
  for (const auto &kernel : root.kernels) {
    offsets.push_back(bytes);
    bytes += (kernel->code.size() + kCodeAlignment - 1) / kCodeAlignment * kCodeAlignment;
  }
  void *start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    refuseMapping();
  mapping = {static_cast<std::byte *>(start), Unmap{bytes}};
  for (size_t i = 0; i < offsets.size(); ++i)
    std::memcpy(mapping.get() + offsets[i], root.kernels[i]->code.data(),
                root.kernels[i]->code.size());
  if (::mprotect(start, bytes, PROT_READ | PROT_EXEC) != 0)
    refuseMapping();
}

MachineCode::Entry MachineCode::entryOf(uint32_t kernel) const {
  const plan::KernelT &table = *root.kernels[kernel];
  requireFeatures(table.features);
  return reinterpret_cast<Entry>(mapping.get() + offsets[kernel] + table.entry);
}

} // namespace hp
