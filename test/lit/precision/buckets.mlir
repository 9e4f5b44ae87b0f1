// What the later passes make of master weights, and of the type for reductions.

// RUN: rm -rf %t && mkdir %t
// RUN: hp-opt %{tower} --mesh fsdp=2 --microbatches 2 --param-dtype bf16 --dump-ir %t/fsdp 2>&1 | FileCheck %s --check-prefix=SUMMARY
// RUN: cat %t/fsdp/*-hp-overlap-collectives.* | FileCheck %s --check-prefix=FSDP
// SUMMARY: GFLOP on cpu in bf16, reduced in f32
// Shards are cast once a step, and the next unit's gather still starts early.
// FSDP: %[[SHARD:.*]] = hp.bucket "tower.weight" {{.*}} : tensor<64xf32,
// FSDP-NEXT: %[[NARROW:.*]] = hp.aten "aten._to_copy.default"(self = %[[SHARD]], dtype = bf16)
// FSDP: hp.microbatches
// FSDP: hp.start all_gather %[[NARROW]] {{.*}} -> !hp.pending<tensor<64xbf16>>
// FSDP: hp.start all_gather
// FSDP: "aten.mm.default"
// FSDP: %[[PACK:.*]] = hp.pack {{.*}} -> tensor<64xbf16,
// FSDP-NEXT: %[[WIDE:.*]] = hp.aten "aten._to_copy.default"(self = %[[PACK]], dtype = f32)
// FSDP: hp.start reduce_scatter %[[WIDE]]
// FSDP: hp.accumulate {{.*}} -> tensor<64xf32,
// FSDP: hp.adamw {{.*}} : tensor<64xf32,

// RUN: hp-opt %{tower} --mesh dp=2 --reduce-dtype bf16 --dump-ir %t/dp
// RUN: cat %t/dp/*-hp-overlap-collectives.* | FileCheck %s --check-prefix=DP
// Only the gradients are narrowed, and they are widened when all reductions have started.
// DP: hp.unpack {{.*}} -> tensor<6x6xf32>
// DP-COUNT-3: hp.start all_reduce {{.*}} -> !hp.pending<tensor<48xbf16>>
// DP-COUNT-3: "aten._to_copy.default"({{.*}} dtype = f32)
// DP: hp.squared_norm

// RUN: hp-opt %{tower} --mesh pp=2 --microbatches 2 --transpose tower --transpose-share all --transpose-backward owner --param-dtype bf16 --dump-ir %t/pp
// RUN: cat %t/pp/*-hp-split-ranks.* | FileCheck %s --check-prefix=PP
// The block's weights travel narrow, and its gradients come back wide.
// PP-LABEL: @step_pp1
// PP: hp.receive label {{[0-9]+}} from 0 : tensor<64xbf16>
// PP: hp.microbatches
// PP: hp.accumulate {{.*}} -> tensor<6x6xf32>
// PP: hp.send {{.*}} to 0 : tensor<6x6xf32>

// RUN: not hp-opt %{linear} --mesh dp=1 --param-dtype f16 -o %t/a.plan 2>&1 | FileCheck %s --check-prefix=PARAM
// RUN: not hp-opt %{linear} --mesh dp=1 --reduce-dtype f64 -o %t/a.plan 2>&1 | FileCheck %s --check-prefix=REDUCE
// RUN: sed s/f32/f64/g %{linear} > %t/double.mlir
// RUN: not hp-opt %t/double.mlir --mesh dp=1 --param-dtype bf16 -o %t/a.plan 2>&1 | FileCheck %s --check-prefix=DOUBLE
// PARAM: error: --param-dtype is 'bf16' or 'f32', not 'f16'
// REDUCE: error: --reduce-dtype is 'bf16' or 'f32', not 'f64'
// DOUBLE: error: the parameter 'layers.0.weight' was exported in 'f64', so it cannot compute in 'bf16'
// DOUBLE-NEXT: note: export the model in float32, or drop --param-dtype
