// Flags and their values forgive case and spaces: both commands write the same plan.
// RUN: rm -rf %t && mkdir %t && cd %t
// RUN: hp-opt %{linear} --mesh pp=2,fsdp=2 --microbatches 2 --schedule zb-h1 --split layers.1 \
// RUN:   --param-dtype bf16 --target cpu --bucket-size 64 --keep-gathered -o a.plan
// RUN: hp-opt %{linear} --MESH "PP = 2," FSDP=2 "--Micro_Batches 2" --schedule="ZB H1" \
// RUN:   --split " layers.1 " --param_dtype BFloat16 -target " CPU " --bucket-size " 64 b " \
// RUN:   --KeepGathered -o " b .plan"
// RUN: cmp a.plan " b .plan"

// DEFINE: %{compile} = not hp-opt %{linear} -o c.plan
// RUN: %{compile} --mesch dp=2 2>&1 | FileCheck %s --check-prefix=FLAG
// RUN: %{compile} --mesh dp=2 --micro 2 2>&1 | FileCheck %s --check-prefix=START
// RUN: %{compile} --mesh dp=2 --quickly 2>&1 | FileCheck %s --check-prefix=FAR
// RUN: %{compile} --mesh dp=2 --target cdua 2>&1 | FileCheck %s --check-prefix=TARGET
// RUN: %{compile} --mesh pp=2 --schedule interleave 2>&1 | FileCheck %s --check-prefix=SCHEDULE
// RUN: %{compile} --mesh dp=2 --param-dtype bf6 2>&1 | FileCheck %s --check-prefix=DTYPE
// RUN: %{compile} --mesh dp=2 --bucket-size 1.5Mbi 2>&1 | FileCheck %s --check-prefix=SIZE
// FLAG: hp-opt: error: there is no flag --mesch; did you mean '--mesh'?
// START: did you mean '--microbatches'?
// FAR: there is no flag --quickly; see hp-opt --help
// TARGET: --target is 'cpu' or 'cuda', not 'cdua'; did you mean 'cuda'?
// SCHEDULE: did you mean 'interleaved'?
// DTYPE: did you mean 'bf16'?
// SIZE: --bucket-size: must be a size {{.*}}; did you mean {{.*}}'MiB'
