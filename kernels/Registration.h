#pragma once

namespace hp::kernels {

/// Makes the hyperplan.* ops known to libtorch's dispatcher. Any thread may call it, any number of
/// times. A static registrar would not do: the linker drops it from a static library.
void registerOps();

} // namespace hp::kernels
