// RUN: hp-opt %s --hp-apply-mesh="mesh=dp=2,FSDP=2 microbatches=2" | FileCheck %s
// RUN: not hp-opt %s --hp-apply-mesh="mesh=dp=3" 2>&1 | FileCheck %s --check-prefix=UNEVEN
// RUN: not hp-opt %s --hp-apply-mesh="mesh=dp=8 microbatches=4" 2>&1 | FileCheck %s --check-prefix=FEW
// RUN: not hp-opt %s --hp-apply-mesh="mesh=fspd=2" 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not hp-opt %s --hp-apply-mesh="mesh=dp=2,dp=2" 2>&1 | FileCheck %s --check-prefix=TWICE
// RUN: not hp-opt %s --hp-apply-mesh="mesh=dp=0" 2>&1 | FileCheck %s --check-prefix=SIZE
// RUN: not hp-opt %s --hp-apply-mesh="mesh=dp=65536,fsdp=65536" 2>&1 | FileCheck %s --check-prefix=HUGE
// RUN: not hp-opt %s --hp-apply-mesh="microbatches=0" 2>&1 | FileCheck %s --check-prefix=NONE

// CHECK: hp.mesh = #hp.mesh<dp(2), fsdp(2), mb(2)>
// CHECK: hp.input "x" : tensor<16x6xf32, #hp.placement<[dp(2) * fsdp(2) * mb(2) * 2, 6]>>
// UNEVEN: the 16 samples of the input 'x' do not divide evenly over dp=3
// FEW: do not divide evenly over dp=8,mb=4
// UNKNOWN: unknown axis 'fspd'; the axes are pp, dp, fsdp{{.*}}; did you mean 'fsdp'?
// TWICE: the axis 'dp' appears twice
// SIZE: expected AXIS=SIZE
// HUGE: a mesh has at most
// NONE: --microbatches must be from 1
func.func @step() {
  %x = hp.input "x" : tensor<16x6xf32>
  return
}
