// run.sh links the ops with this in place of the CPU's kernels, which would need Highway.

#include "kernels/cpu/Mhc.h"
#include "kernels/mhc/Reference.h"

#include <stdexcept>

namespace hp::kernels {

[[noreturn]] static void refuse() {
  throw std::runtime_error("test/gpu/run.sh built the mHC ops for CUDA tensors alone. For the "
                           "CPU's kernels, unset HYPERPLAN_BUILD and use ./dev exec.");
}

void cpu::run(const mhc::Forward<float> &, Resources &) { refuse(); }
void cpu::run(const mhc::Backward<float> &, Resources &) { refuse(); }
void cpu::run(const mhc::Collapse<float> &, Resources &) { refuse(); }
void cpu::run(const mhc::CollapseBackward<float> &, Resources &) { refuse(); }

namespace mhc::reference {
template <>
void run(const Forward<double> &) {
  refuse();
}
template <>
void run(const Backward<double> &) {
  refuse();
}
template <>
void run(const Collapse<double> &) {
  refuse();
}
template <>
void run(const CollapseBackward<double> &) {
  refuse();
}
} // namespace mhc::reference

} // namespace hp::kernels
