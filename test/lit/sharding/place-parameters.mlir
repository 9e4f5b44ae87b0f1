// DEFINE: %{place} = hp-opt %s --hp-apply-mesh=mesh=dp=2,fsdp=2,cp=2,tp=2 --hp-place-parameters
// RUN: %{place}='pins=*.weight=tp:shard(0),head.*=TP:Shard(-1),*.gain=fsdp:replicate' | FileCheck %s
// RUN: %{place}='pins=*.gain=fsdp:replicate' --hp-form-buckets | FileCheck %s --check-prefix=STORED
// RUN: not %{place}='pins=nothing=tp:shard(0)' 2>&1 | FileCheck %s --check-prefix=NOTHING
// RUN: not %{place}='pins=*=tp:shard(1)' 2>&1 | FileCheck %s --check-prefix=DIM
// RUN: not %{place}='pins=*=pp:replicate' 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not %{place}='pins=*=dp:shard(0)' 2>&1 | FileCheck %s --check-prefix=REPLICAS
// RUN: not %{place}='pins=*=tp:rows' 2>&1 | FileCheck %s --check-prefix=SYNTAX
// RUN: not %{place}='pins=*.gain=tp:shard(0),*.gain=cp:shard(0)' 2>&1 | FileCheck %s --check-prefix=CLASH

// Any name of a tied weight matches, and the later pin wins.
// CHECK: ["embed.weight", "head.weight"] {hp.pinned = #hp.mesh<tp(2)>} : {{.*}}<[5, tp(2) * 2]>
// CHECK: ["up.weight"] {hp.pinned = #hp.mesh<tp(2)>} : {{.*}}<[tp(2) * 2 of 3, 4]>
// CHECK: ["norm.gain"] {hp.pinned = #hp.mesh<fsdp(2)>} : tensor<4xf32>
// STORED: hp.bucket {{.*}}"up.weight"{{.*}} : tensor<64xf32, #hp.placement<[fsdp(2) * 32]>>
// STORED-NEXT: hp.bucket {{.*}}"norm.gain"{{.*}} : tensor<16xf32>
// NOTHING: 'nothing' matches no parameter; names look like 'norm.gain'
// DIM: 'norm.gain' has the shape [4], and so no dimension 1
// UNKNOWN: has no axis 'pp'
// REPLICAS: dp replicates weights
// SYNTAX: expected GLOB=AXIS:shard(D) or GLOB=AXIS:replicate
// CLASH: 'norm.gain' is already placed as [tp(2) * 2]
func.func @step() {
  %tied = hp.parameter ["embed.weight", "head.weight"] : tensor<5x4xf32>
  %up = hp.parameter ["up.weight"] : tensor<3x4xf32>
  %gain = hp.parameter ["norm.gain"] : tensor<4xf32>
  return
}
