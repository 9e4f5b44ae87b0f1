// Built for one instruction set, Highway needs only these from its library. run.sh has none.

#include <hwy/aligned_allocator.h>

#include <new>

namespace hwy {

void *AllocateAlignedBytes(size_t bytes, AllocPtr, void *) {
  return ::operator new(bytes, std::align_val_t{HWY_ALIGNMENT});
}

void FreeAlignedBytes(const void *memory, FreePtr, void *) {
  ::operator delete(const_cast<void *>(memory), std::align_val_t{HWY_ALIGNMENT});
}

} // namespace hwy
