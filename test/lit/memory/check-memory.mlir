// RUN: hp-opt %s --hp-check-memory --split-input-file --verify-diagnostics

!t = tensor<16xf32>

func.func @overwrites_a_live_operand() attributes {hp.arena = 128} {
  // expected-note@+1 {{bytes 0 to 64 belong to this op}}
  %x = hp.input "x" {hp.offsets = array<i64: 0>} : !t
  // expected-error@+1 {{writes bytes 0 to 64, which are in use}}
  %0 = hp.aten "aten.neg.default"(self = %x) {hp.offsets = array<i64: 0>} : (!t) -> !t
  %1 = hp.copy %x {hp.offsets = array<i64: 64>} : !t
  return
}

// -----

!shard = tensor<32xf32, #hp.placement<[dp(2) * 16]>>

func.func @reuses_a_source_in_flight() attributes {hp.arena = 192} {
  // expected-note@+1 {{belong to this op}}
  %x = hp.input "x" {hp.offsets = array<i64: 0>} : !shard
  %0 = hp.start all_gather %x along <dp(2)> {hp.offsets = array<i64: 64>} : !shard -> !hp.pending<tensor<32xf32>>
  // expected-error@+1 {{which are in use}}
  %y = hp.input "y" {hp.offsets = array<i64: 0>} : !shard
  %1 = hp.wait %0 : !hp.pending<tensor<32xf32>>
  return
}

// -----

func.func @outside_the_arena() attributes {hp.arena = 64} {
  // expected-error@+1 {{has no place in the arena of 64 bytes}}
  %x = hp.input "x" {hp.offsets = array<i64: 4>} : tensor<16xf32>
  return
}

// -----

func.func @read_after_reshard() attributes {hp.arena = 128} {
  %whole = hp.input "x" {hp.offsets = array<i64: 0>} : tensor<16xf32>
  %w = hp.unpack %whole at 0 : tensor<16xf32> -> tensor<4xf32>
  hp.reshard %whole : tensor<16xf32>
  // expected-error@+1 {{reads a gathered bucket after its hp.reshard}}
  %0 = hp.copy %w {hp.offsets = array<i64: 64>} : tensor<4xf32>
  return
}

// -----

func.func @no_layouts() {
  %x = hp.input "x" : tensor<3x4xf32>
  %0 = hp.aten "aten.permute.default"(self = %x, dims = [1, 0]) : (tensor<3x4xf32>) -> tensor<4x3xf32>
  // expected-error@+1 {{run --hp-assign-layouts first}}
  %1 = hp.aten "aten.reshape.default"(self = %0, shape = [12]) : (tensor<4x3xf32>) -> tensor<12xf32>
  return
}
