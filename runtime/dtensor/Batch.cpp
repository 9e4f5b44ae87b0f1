#include "runtime/dtensor/Batch.h"

#include "runtime/Text.h"
#include "runtime/comm/Parts.h"
#include "runtime/dtensor/Agreement.h"

#include <algorithm>
#include <format>

namespace hp::dtensor {
namespace {

std::vector<std::string> flawsOf(const Batch &batch, const std::vector<PlanInput> &inputs,
                                 const DeviceMesh &mesh) {
  std::vector<std::string> flaws;
  for (const PlanInput &input : inputs) {
    auto given = batch.find(input.name);
    if (given == batch.end()) {
      flaws.push_back(
          std::format("'{}' is missing; the plan needs {}", input.name, input.type.str(mesh)));
      continue;
    }
    TensorType type = input.type;
    // It makes no difference how an input that is never read is placed.
    if (input.reads.empty() && given->second.mesh() == mesh &&
        given->second.shape() == type.layout.shape())
      type.layout = given->second.layout();
    if (std::optional<std::string> flaw = type.mismatch(input.name, given->second, mesh))
      flaws.push_back(*flaw);
  }
  for (const auto &[name, tensor] : batch)
    if (std::ranges::find(inputs, name, &PlanInput::name) == inputs.end())
      flaws.push_back(std::format("'{}' is not an input of the plan", name));
  return flaws;
}

void addRead(PlanInput &input, Layout layout) {
  if (input.reads.empty() || layout.localElements() < input.type.layout.localElements())
    input.type.layout = layout;
  if (std::ranges::find(input.reads, layout) == input.reads.end())
    input.reads.push_back(std::move(layout));
}

} // namespace

std::optional<std::string> TensorType::mismatch(const std::string &name, const DTensor &given,
                                                const DeviceMesh &mesh) const {
  if (given.mesh() != mesh)
    return std::format("'{}' lies on the mesh {}, which is not the mesh {} that runs the plan",
                       name, given.mesh().str(), mesh.str());
  if (given.dtype() != dtype || !areEquivalent(given.layout(), layout))
    return std::format("'{}' is {}, but the plan needs {}", name, given.str(), str(mesh));
  return std::nullopt;
}

std::string TensorType::str(const DeviceMesh &mesh) const {
  return std::format("{} {} {}", c10::getDtypeNames(dtype).first, formatShape(layout.shape()),
                     describe(placementsOf(layout, mesh.grid()), mesh.grid()));
}

std::vector<PlanInput> inputsOf(const LoadedPlan &plan) {
  std::vector<PlanInput> inputs;
  for (const auto &input : plan.tables().inputs)
    inputs.push_back({input->name, {toScalarType(input->dtype), Layout(input->shape)}, {}});
  // Those of other stages too, as all ranks check and redistribute a batch together.
  for (const LoadedStage &stage : plan.stages())
    for (const auto &function : stage.tables().functions)
      for (const auto &instruction : function->instructions)
        if (const plan::LoadInputT *load = instruction->operation.AsLoadInput())
          addRead(inputs[load->input], stage.placementOf(load->result).without(kTimeAxis));
  return inputs;
}

BatchSource::BatchSource(const Batch &batch, const std::vector<PlanInput> &inputs,
                         const DeviceMesh &mesh) {
  requireNoFlaws(mesh, flawsOf(batch, inputs, mesh), "the batch does not fit the plan");
  for (const PlanInput &input : inputs) {
    DTensor given = batch.find(input.name)->second.detach();
    std::vector<Version> &made = versions.emplace_back();
    for (const Layout &layout : input.reads)
      made.push_back({layout, asPlainMemory(given.redistribute(layout).toLocal())});
  }
}

void BatchSource::read(size_t input, int64_t, const Layout &layout, const Coordinates &at,
                       void *into) const {
  const Version &version =
      *std::ranges::find(versions[input], layout.without(kTimeAxis), &Version::layout);
  Shape strides = rowMajorStrides(layout.localShape(at));
  Overlap(partAt(version.layout, at), partAt(layout, at))
      .copy(memoryOf(version.local), {static_cast<std::byte *>(into), strides},
            version.local.element_size());
}

} // namespace hp::dtensor
