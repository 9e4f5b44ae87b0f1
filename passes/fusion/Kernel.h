// The description of one generated kernel: what the grouping hands to code generation.

#pragma once

#include "passes/fusion/formulas/Formulas.h"

#include "mlir/IR/Types.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hp::fusion {

/// One value for each point of a nest. A value of type bfloat16 is held as float32.
struct Node {
  enum class Kind : uint8_t {
    /// The element of `operand` at the position `offset + sum(index[d] * strides[d])`.
    Load,
    /// `number`, converted to `type`.
    Constant,
    /// `formula` of `inputs`.
    Apply,
    /// Of `inputs[0]` along the innermost dimension, and the same for the whole row. The type is
    /// float32. The maximum of a row with a NaN is NaN.
    Sum,
    Max,
    /// Writes `inputs[0]`, which has the operand's type, to that position of `operand`. Along a
    /// dimension of stride 0 the value does not vary, so it may be written once or repeatedly.
    Store,
  };

  Kind kind = Kind::Load;
  /// The element type of the value.
  mlir::Type type;
  /// Positions of earlier nodes of the nest.
  std::vector<unsigned> inputs;
  unsigned operand = 0;
  /// In elements, with a stride for each dimension of the nest. None is negative; 0 broadcasts.
  int64_t offset = 0;
  std::vector<int64_t> strides;
  double number = 0;
  std::optional<Formula> formula;

  bool operator==(const Node &) const = default;
};

/// Loops over `sizes`, outermost first. There is at least one size, and none is 0. Dimensions that
/// could be merged have been, but for the innermost one of a nest that reduces. Only that dimension
/// may have a store of stride 0.
///
/// The stores are the last nodes. A result may lie over an operand that is loaded with the store's
/// own offset and strides. So operands may alias, every load of a point (in any sweep over its row)
/// must come before any store to that point, and no point may be computed again once it is stored.
struct Nest {
  std::vector<int64_t> sizes;
  std::vector<Node> nodes;

  bool operator==(const Nest &) const = default;
};

/// The nests are independent: they write different elements, and none reads what another writes.
struct Kernel {
  /// The element type behind each pointer: first those that are read, then those that are written.
  /// A bool takes a byte. A pointer is aligned to its element only.
  std::vector<mlir::Type> operands;
  std::vector<Nest> nests;

  bool operator==(const Kernel &) const = default;
};

enum class Target : uint8_t { Cpu, Cuda };

/// Plan.fbs gives the calling convention.
struct CompiledKernel {
  /// Machine code, or PTX text.
  std::string code;
  /// On CPUs: the byte of `code` at which the function starts, the number of work items, and the
  /// processor's features that it needs, such as "avx2". Results do not depend on how the items are
  /// divided among calls.
  uint64_t entry = 0;
  int64_t items = 0;
  std::vector<std::string> features;
  /// On CUDA: the entry's name, the number of blocks, and the threads in each.
  std::string name;
  uint32_t grid = 0, block = 0;
};

/// One result for each kernel, in order. The caller leaves out duplicates.
llvm::Expected<std::vector<CompiledKernel>> compileKernels(llvm::ArrayRef<Kernel> kernels,
                                                           Target target);

} // namespace hp::fusion
