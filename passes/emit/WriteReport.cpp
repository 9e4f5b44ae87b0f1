// Needs: planned memory.
// Guarantees: the file holds the figures of one step, as docs/compiling.md describes them. It
// changes nothing in the IR.

#include "passes/Passes.h"
#include "passes/analysis/Cost.h"
#include "passes/emit/Figures.h"
#include "passes/emit/OutputFile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <nlohmann/json.hpp>

using namespace mlir;
using Json = nlohmann::ordered_json;

namespace hp {

#define GEN_PASS_DEF_WRITEREPORT
#include "passes/Passes.h.inc"

namespace {
struct Report {
  Mesh mesh;
  int64_t microbatches = 1;
  std::string target, speeds;
  /// Empty where the export's own types are kept.
  std::string paramDtype, reduceDtype;
  std::vector<Figures> stages;
  /// For each kind, that of the stage which sends the most.
  Collectives collectives;
  /// The fields of `hp.pipeline`.
  Json pipeline = Json::object();
  double seconds = 0;
};
} // namespace

static Json toJson(Attribute value) {
  if (auto text = dyn_cast<StringAttr>(value))
    return text.str();
  if (auto number = dyn_cast<FloatAttr>(value))
    return number.getValueAsDouble();
  Json items = Json::array();
  if (auto list = dyn_cast<ArrayAttr>(value))
    for (Attribute item : list)
      items.push_back(toJson(item));
  return items;
}

static std::string nameOfDtype(func::FuncOp step, StringRef attribute) {
  auto type = step->getAttrOfType<TypeAttr>(attribute);
  if (!type)
    return "";
  return type.getValue().isBF16() ? "bf16" : "f32";
}

static std::optional<Report> measure(ModuleOp module) {
  Report report;
  double outside = 0;
  for (func::FuncOp step : module.getOps<func::FuncOp>()) {
    std::optional<Figures> figures = Figures::of(step);
    if (!figures)
      return std::nullopt;
    report.mesh = meshOf(step);
    report.microbatches = sizeOfAxis(step, kTimeAxis);
    report.target = targetsCuda(step) ? "cuda" : "cpu";
    report.speeds = Speeds::of(step).source.str();
    report.paramDtype = nameOfDtype(step, attr::kParamDtype);
    report.reduceDtype = nameOfDtype(step, attr::kReduceDtype);
    if (auto pipeline = step->getAttrOfType<DictionaryAttr>(attr::kPipeline))
      for (NamedAttribute field : pipeline)
        report.pipeline[field.getName().str()] = toJson(field.getValue());
    for (const auto &[key, traffic] : figures->collectives)
      if (Traffic &most = report.collectives[key]; traffic.bytes >= most.bytes)
        most = traffic;
    report.seconds = std::max(report.seconds, figures->secondsInLoop);
    outside = std::max(outside, figures->secondsOutside);
    report.stages.push_back(std::move(*figures));
  }
  std::erase_if(report.mesh.axes, std::mem_fn(&Axis::runsInTime));
  report.seconds = report.pipeline.value("loop_seconds", report.seconds) + outside;
  return report;
}

static Json causesOf(const Traffic &traffic) {
  Json causes = Json::array();
  for (const Cause &cause : llvm::make_second_range(traffic.causes)) {
    Origin origin(cause.first->getLoc());
    causes.push_back({{"location", origin.line},
                      {"module", origin.module},
                      {"from", cause.from.str()},
                      {"to", cause.to.str()},
                      {"count", cause.count},
                      {"bytes", cause.bytes}});
  }
  return causes;
}

static void addStage(Json &json, const Figures &stage) {
  for (AtenOp call : stage.fallbacks)
    json["fallbacks"].push_back(
        {{"op", call.getTarget().str()},
         {"location", Origin(call.getLoc()).line},
         {"bytes", call->getAttrOfType<IntegerAttr>(attr::kFallback).getInt()}});
  for (BucketOp bucket : stage.buckets)
    for (auto member : bucket.getMembers().getAsRange<MemberAttr>())
      json["parameters"].push_back({{"name", cast<StringAttr>(member.getNames()[0]).str()},
                                    {"placement", placementOf(member.getTensorType()).str()},
                                    {"unit", bucket.getName().str()},
                                    {"sharded", !bucket.getShardAxes().empty()},
                                    {"stage", json["stages"].size()}});
  json["stages"].push_back({{"peak_bytes", stage.peakBytes},
                            {"arena_bytes", stage.arenaBytes},
                            {"state_bytes", stage.stateBytes},
                            {"flops", stage.flops},
                            {"fused_groups", stage.groups},
                            {"fused_calls", stage.groupedCalls}});
}

static std::string toJson(const Report &report) {
  auto orNull = [](const std::string &text) { return text.empty() ? Json() : Json(text); };
  Json json = {{"world_size", report.mesh.worldSize()},
               {"mesh", Json::object()},
               {"microbatches", report.microbatches},
               {"target", report.target},
               {"param_dtype", orNull(report.paramDtype)},
               {"reduce_dtype", orNull(report.reduceDtype)},
               {"step_seconds", report.seconds},
               {"speeds", report.speeds},
               {"bubble", 0.0},
               {"transposed", Json::array()},
               {"stages", Json::array()},
               {"collectives", Json::array()},
               {"fallbacks", Json::array()},
               {"parameters", Json::array()}};
  json.update(report.pipeline);
  for (const Axis &axis : report.mesh.axes)
    json["mesh"][axis.name] = axis.size;
  for (const Figures &stage : report.stages)
    addStage(json, stage);
  for (const auto &[key, traffic] : report.collectives)
    json["collectives"].push_back({{"kind", key.first},
                                   {"axes", key.second},
                                   {"count", traffic.count},
                                   {"bytes", traffic.bytes},
                                   {"causes", causesOf(traffic)}});
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

static void emitRemarks(const Report &report) {
  for (auto [index, stage] : llvm::enumerate(report.stages)) {
    for (const auto &[key, traffic] : stage.collectives) {
      for (const Cause &cause : llvm::make_second_range(traffic.causes)) {
        InFlightDiagnostic remark = emitRemark(cause.first->getLoc());
        if (report.stages.size() > 1)
          remark << "on pp " << index << ", ";
        remark << key.first << " along " << llvm::join(key.second, ", ");
        if (cause.from == cause.to)
          remark << " moves " << cause.from.str();
        else
          remark << " turns " << cause.from.str() << " into " << cause.to.str();
        remark << "; " << cause.count << " a step";
        if (cause.modules.size() > 1)
          remark << " in " << cause.modules.size() << " modules";
        remark << ", sending " << formatBytes(cause.bytes);
      }
    }
  }
}

static void printPipeline(const Json &pipeline, raw_ostream &out) {
  auto listed = [&](const char *field) {
    return llvm::join(pipeline.value(field, std::vector<std::string>()), ", ");
  };
  out << llvm::formatv("  schedule        {0}, with a predicted bubble of {1:P1}\n",
                       pipeline.value("schedule", ""), pipeline.value("bubble", 0.0))
      << "  cuts before     " << listed("cuts") << "\n";
  if (!pipeline.contains("untransposed_seconds"))
    return;
  const double change =
      (pipeline.value("loop_seconds", 0.0) / pipeline.value("untransposed_seconds", 1.0)) - 1;
  out << llvm::formatv("  transposed      {0} (share {1}, backward {2}): ", listed("transposed"),
                       pipeline.value("transpose_share", ""),
                       pipeline.value("transpose_backward", ""));
  if (std::abs(change) < 0.0005)
    out << "no change is predicted\n";
  else
    out << llvm::formatv("a predicted {0}, the step {1:P1} {2}\n", change > 0 ? "loss" : "gain",
                         std::abs(change), change > 0 ? "longer" : "shorter");
}

static void printSummary(const Report &report, raw_ostream &out) {
  const int64_t ranks = report.mesh.worldSize();
  out << ranks << (ranks == 1 ? " rank (" : " ranks (") << report.mesh.str() << ")";
  if (report.microbatches > 1)
    out << ", " << report.microbatches << " micro-batches";
  out << ". For one step, on the busiest rank:\n";
  const Figures &largest = *std::ranges::max_element(report.stages, {}, &Figures::peakBytes);
  const Figures &busiest = *std::ranges::max_element(report.stages, {}, &Figures::flops);
  out << "  memory          " << formatBytes(largest.peakBytes) << ", of which "
      << formatBytes(largest.stateBytes) << " weights, gradients and optimizer state\n"
      << llvm::formatv("  compute         {0:F3} GFLOP on {1}", busiest.flops / 1e9, report.target);
  if (report.paramDtype == "bf16" || report.reduceDtype == "bf16")
    out << (report.paramDtype.empty() ? "" : " in " + report.paramDtype) << ", reduced in "
        << report.reduceDtype;
  out << "\n";
  for (const auto &[key, traffic] : report.collectives)
    out << llvm::formatv("  {0,-15} {1} along {2}, sending {3}\n", key.first, traffic.count,
                         llvm::join(key.second, ", "), formatBytes(traffic.bytes));
  if (!report.pipeline.empty())
    printPipeline(report.pipeline, out);
  if (report.microbatches < std::ssize(report.stages))
    out << "note: some of the " << report.stages.size()
        << " pipeline ranks are always idle; raise --microbatches to that many or more\n";
}

namespace {
struct WriteReport : impl::WriteReportBase<WriteReport> {
  using Base::Base;

  void runOnOperation() override {
    std::optional<Report> report = measure(getOperation());
    if (!report || (!path.empty() && failed(writeFile(&getContext(), path, toJson(*report)))))
      return signalPassFailure();
    if (explain)
      emitRemarks(*report);
    if (summarize && !report->stages.empty())
      printSummary(*report, llvm::errs());
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace hp
