// The kernels of a plan. Equal groups share one, in all stages, and it is compiled once.

#pragma once

#include "passes/fusion/Group.h"
#include "runtime/plan/Schema.h"

namespace hp {

class KernelTable {
public:
  /// The number of the op's kernel in the plan. Fails with a message.
  std::optional<uint32_t> add(FusedOp op, const Layouts &layouts);

  /// Generates the code for the plan's target. Fails with a message.
  mlir::LogicalResult compileInto(plan::PlanT &plan, mlir::Location location) const;

private:
  struct Parameter {
    mlir::Type element;
    Shape shape, strides;

    bool operator==(const Parameter &) const = default;
  };
  /// Tensors of different shapes may need the same loops, so entries may share their code.
  struct Entry {
    size_t kernel = 0;
    std::vector<Parameter> parameters;

    bool operator==(const Entry &) const = default;
  };

  std::vector<fusion::Kernel> kernels;
  std::vector<Entry> entries;
};

} // namespace hp
