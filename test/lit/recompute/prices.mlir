// As the price of memory rises, element-wise work is repeated first, and then products.

// DEFINE: %{price} = 0.0
// DEFINE: %{priced} = sed 's/@step()/@step() attributes {hp.byte_prices = array<f64: %{price}>}/' %S/../Inputs/blocks.mlir
// DEFINE: %{recompute} = %{priced} | hp-opt --hp-recompute | FileCheck %s
// DEFINE: %{gathers} = %{priced} | hp-opt --hp-apply-mesh=mesh=fsdp=2 --hp-propagate-placements \
// DEFINE:   --hp-insert-redistributions --hp-form-buckets --hp-regather | grep hp.unshard

// RUN: %{recompute} --check-prefix=FREE
// RUN: %{gathers} | count 2
// FREE: hp.loss
// FREE-NOT: "aten.silu.default"

// REDEFINE: %{price} = 10.0
// RUN: %{recompute} --check-prefix=CHEAP
// RUN: %{gathers} | count 3
// CHEAP: %[[X:.*]] = hp.input "x"
// CHEAP-NEXT: %[[H:.*]] = hp.aten "aten.mm.default"(self = %[[X]],
// CHEAP: hp.loss
// CHEAP-NOT: "aten.mm.default"(self = %[[X]],
// CHEAP: "aten.silu.default"(self = %[[H]])

// REDEFINE: %{price} = 1000.0
// RUN: %{recompute} --check-prefix=DEAR
// DEAR: %[[X:.*]] = hp.input "x"
// DEAR: hp.loss
// DEAR: %[[H:.*]] = hp.aten "aten.mm.default"(self = %[[X]],
// DEAR-NEXT: "aten.silu.default"(self = %[[H]])

// RUN: echo 'func.func @step() attributes {hp.byte_prices = 1} { return }' | not hp-opt 2>&1 | FileCheck %s --check-prefix=BAD
// BAD: 'hp.byte_prices' must be an array of f64
