#include "runtime/executor/AtenForm.h"

#include "runtime/plan/FrameUse.h"

#include <algorithm>

namespace hp {
namespace {

/// The calls choose their results' layouts, which need not be those that the compiler chose.
bool needsRowMajor(const plan::CallT &call) {
  return call.target == "aten.view.default" || call.target == "aten._unsafe_view.default";
}

} // namespace

AtenForm::AtenForm(const plan::FusedT &table, const Values &values)
    : table(table), values(values), dying(table.calls.size()) {
  std::set<uint32_t> readLater;
  for (size_t i = dying.size(); i-- > 0;)
    for (uint32_t operand : tensorsIn(table.calls[i]->arguments))
      if (readLater.insert(operand).second)
        dying[i].push_back(operand);
}

std::vector<at::Tensor> AtenForm::run(const std::vector<at::Tensor> &operands,
                                      const Filter &filter) const {
  std::map<uint32_t, at::Tensor> live;
  auto define = [&](uint32_t value, const at::Tensor &tensor) {
    live[value] = filter ? filter(tensor) : tensor;
  };
  for (size_t i = 0; i < operands.size(); ++i)
    define(table.operands[i], operands[i]);

  const LoadedStage &stage = values.stage();
  std::vector<at::Tensor> results(table.results.size());
  for (size_t step = 0; step < dying.size(); ++step) {
    const plan::CallT &source = *table.calls[step];
    const BoundCall call(source, values, [&](uint32_t value) {
      return needsRowMajor(source) ? live.at(value).contiguous() : live.at(value);
    });
    const std::vector<at::Tensor> made = call.run();
    for (size_t i = 0; i < made.size(); ++i) {
      if (source.results[i] < 0)
        continue;
      const auto value = static_cast<uint32_t>(source.results[i]);
      call.checkResult(made[i], stage.dtypeOf(value),
                       stage.placementOf(value).localShape(values.coordinates()));
      define(value, made[i]);
      if (auto place = std::ranges::find(table.results, value); place != table.results.end())
        results[place - table.results.begin()] = apartFromResults(made[i]);
    }
    for (uint32_t value : dying[step])
      live.erase(value);
  }
  return results;
}

at::Tensor AtenForm::apartFromResults(const at::Tensor &tensor) const {
  const bool overlaps = std::ranges::any_of(
      table.results, [&](uint32_t result) { return overlap(tensor, values[result]); });
  return overlaps ? tensor.clone() : tensor;
}

c10::ScalarType AtenForm::coarsestDtype() const {
  std::set<c10::ScalarType> dtypes;
  for (const auto &call : table.calls)
    for (int32_t result : call->results)
      if (result >= 0)
        dtypes.insert(values.stage().dtypeOf(result));
  for (c10::ScalarType dtype : {c10::kBFloat16, c10::kHalf, c10::kFloat})
    if (dtypes.contains(dtype))
      return dtype;
  return c10::kDouble;
}

} // namespace hp
