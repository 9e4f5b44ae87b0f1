#pragma once

namespace torch {
class Library;
} // namespace torch

namespace hp::kernels::mhc {

/// Defines mhc_boundary and mhc_collapse, their backwards, and an `.out` overload of each.
///
/// Any tensor may have any strides, and there may be no tokens. No result may overlap an input.
/// bfloat16 and float32 streams take the CPU's or CUDA's kernels, and float64 the reference.
void defineOps(torch::Library &library);

} // namespace hp::kernels::mhc
