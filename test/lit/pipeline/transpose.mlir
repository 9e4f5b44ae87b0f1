// DEFINE: %{options} =
// DEFINE: %{run} = hp-opt --hp-apply-mesh="mesh=pp=2 microbatches=4" --hp-simplify \
// DEFINE:   --hp-propagate-placements --hp-insert-redistributions \
// DEFINE:   --hp-cut-stages="schedule=1f1b %{options}" --hp-form-buckets --hp-lower-hooks \
// DEFINE:   --hp-apply-optimizer --hp-loop-microbatches --hp-transpose

// REDEFINE: %{options} = transpose=tower share=all backward=owner
// RUN: %{run} %{tower} | FileCheck %s --check-prefixes=TRAINED,OWNER
// REDEFINE: %{options} = transpose=tower share=first backward=recompute
// RUN: %{run} %{tower} | FileCheck %s --check-prefixes=TRAINED,RECOMPUTE

// TRAINED: %[[STORED:.*]] = hp.bucket "tower.weight"
// TRAINED-NEXT: %[[SENT:.*]] = hp.broadcast %[[STORED]]
// TRAINED-NOT: hp.broadcast
// TRAINED: hp.unpack %[[SENT]]
// TRAINED: %[[OUT:.*]] = hp.aten "aten.mm.default"{{.*}} {hp.task = "transposed forward"}
// TRAINED-NEXT: hp.transfer %[[OUT]] {hp.task = "forward 0"}
// TRAINED: %[[BACK:.*]] = hp.transfer %{{.*}} {hp.task = "transposed backward"}
// TRAINED: "aten.mm.default"({{.*}} mat2 = %[[BACK]]) {hp.task = "transposed backward"}
// TRAINED: hp.yield
// Only owners that run the backward have parts of the gradient.
// OWNER: hp.collect %
// RECOMPUTE-NOT: hp.collect %
// TRAINED: hp.adamw %[[STORED]]

// A frozen block sends no parameters, and has no backward.
// REDEFINE: %{options} = transpose=tower
// RUN: grep -v 'hp.gradient %%w0' %{tower} | %{run} | FileCheck %s --check-prefix=FROZEN \
// RUN:   --implicit-check-not=hp.broadcast --implicit-check-not='transposed backward' \
// RUN:   --implicit-check-not=hp.transfer
// FROZEN: %[[OUT:.*]] = hp.aten "aten.mm.default"{{.*}} {hp.task = "transposed forward"}
// FROZEN-NEXT: hp.transfer %[[OUT]] {hp.task = "forward 0"}

// REDEFINE: %{options} = transpose=inputs
// RUN: %{run} %{tower} | FileCheck %s --check-prefix=EMPTY --implicit-check-not=hp.broadcast
// EMPTY: %[[X:.*]] = hp.input "x" {hp.task = "transposed forward"}
// EMPTY-NEXT: hp.transfer %[[X]] {hp.task = "forward 0"}

// RUN: hp-opt %{tower} --mesh pp=2 --microbatches 4 --transpose tower -o %t.plan 2>&1 | FileCheck %s --check-prefix=SUMMARY
// SUMMARY: transposed tower (share {{all|first}}, backward {{owner|recompute}}): a predicted {{gain|loss}}
