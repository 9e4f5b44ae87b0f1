#include "passes/emit/KernelTable.h"

#include "passes/emit/PlanTables.h"
#include "passes/fusion/Calls.h"

using namespace mlir;

namespace hp {

template <typename Item>
static size_t findOrAppend(std::vector<Item> &items, Item item) {
  const size_t position = llvm::find(items, item) - items.begin();
  if (position == items.size())
    items.push_back(std::move(item));
  return position;
}

std::optional<uint32_t> KernelTable::add(FusedOp op, const Layouts &layouts) {
  const fusion::Group group = fusion::Group::of(op);
  auto isFusible = [&](Operation *call) { return fusion::isFusible(call, layouts); };
  auto isRoot = [](Value result) { return !isView(result.getDefiningOp()); };
  std::optional<fusion::Kernel> kernel;
  if (llvm::all_of(group.calls, isFusible) && llvm::all_of(group.results, isRoot))
    kernel = fusion::describe(group, layouts);
  if (!kernel) {
    op.emitOpError("holds calls that no kernel can compute together");
    return std::nullopt;
  }
  if (!op.getOverwrites().empty() &&
      op.getOverwrites() != ArrayRef(fusion::overwritesOf(group, *kernel, layouts))) {
    op.emitOpError("lists other operands to overwrite than its kernel can");
    return std::nullopt;
  }
  Entry entry{findOrAppend(kernels, std::move(*kernel)), {}};
  for (Value value : llvm::concat<const Value>(group.operands, group.results))
    entry.parameters.push_back({elementOf(value), layouts[value].shape, layouts[value].strides});
  return findOrAppend(entries, std::move(entry));
}

LogicalResult KernelTable::compileInto(plan::PlanT &plan, Location location) const {
  if (kernels.empty())
    return success();
  auto compiled = fusion::compileKernels(
      kernels, plan.target == plan::Target::Cuda ? fusion::Target::Cuda : fusion::Target::Cpu);
  if (!compiled)
    return emitError(location) << "cannot generate a kernel: " << toString(compiled.takeError())
                               << "; --no-fuse compiles without any";
  // An entry that got no code is left out, and its groups run as their calls.
  std::vector<std::vector<uint32_t>> numbers;
  for (const Entry &entry : entries) {
    const fusion::CompiledKernel &code = (*compiled)[entry.kernel];
    numbers.emplace_back(code.code.empty() ? 0 : 1, static_cast<uint32_t>(plan.kernels.size()));
    if (code.code.empty())
      continue;
    plan::KernelT &kernel = *plan.kernels.emplace_back(std::make_unique<plan::KernelT>());
    kernel.name = code.name;
    for (const Parameter &parameter : entry.parameters) {
      auto &encoded = *kernel.parameters.emplace_back(std::make_unique<plan::KernelParameterT>());
      encoded.dtype = encodeElement(parameter.element).value_or(plan::DType::Float32);
      encoded.shape = parameter.shape;
      encoded.strides = parameter.strides;
    }
    kernel.code.assign(code.code.begin(), code.code.end());
    kernel.entry = code.entry;
    kernel.work_items = code.items;
    kernel.features = code.features;
    kernel.blocks = code.grid;
    kernel.threads = code.block;
  }
  for (const auto &stage : plan.stages)
    for (const auto &function : stage->functions)
      for (const auto &instruction : function->instructions)
        if (plan::FusedT *group = instruction->operation.AsFused())
          group->kernels = numbers[group->kernels.front()];
  return success();
}

} // namespace hp
