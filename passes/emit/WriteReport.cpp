// Needs: planned memory.
// Guarantees: the file holds the figures of the worst rank for one step, as docs/compiling.md
// describes them. It changes nothing in the IR.

#include "passes/Passes.h"
#include "passes/analysis/Cost.h"
#include "passes/analysis/Step.h"
#include "passes/emit/OutputFile.h"

#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <nlohmann/json.hpp>

using namespace mlir;
using Json = nlohmann::ordered_json;

namespace hp {

#define GEN_PASS_DEF_WRITEREPORT
#include "passes/Passes.h.inc"

namespace {
/// Collectives that one line of the model makes between the same placements, in any of its layers.
struct Cause {
  StartOp first;
  int64_t count = 0, bytes = 0;
};

struct Traffic {
  int64_t count = 0, bytes = 0;
  llvm::MapVector<std::tuple<StringAttr, Type, Type>, Cause> causes;

  void add(StartOp start, int64_t runs) {
    Origin origin(start.getLoc());
    auto where =
        StringAttr::get(start.getContext(), origin.line.empty() ? origin.module : origin.line);
    Cause &cause =
        causes.try_emplace({where, start.getSource().getType(), start.getType()}, Cause{start})
            .first->second;
    const int64_t sent = runs * sentBytesOf(start);
    cause = {cause.first, cause.count + runs, cause.bytes + sent};
    count += runs;
    bytes += sent;
  }
};

struct Figures {
  Mesh mesh;
  int64_t microbatches = 1, peakBytes = 0, stateBytes = 0;
  double flops = 0, seconds = 0;
  std::map<std::pair<std::string, std::vector<std::string>>, Traffic> collectives;
  SmallVector<AtenOp> fallbacks;
  SmallVector<BucketOp> buckets;
};
} // namespace

static Figures measure(func::FuncOp step) {
  Figures figures;
  for (Mesh mesh = meshOf(step); const Axis &axis : mesh.axes) {
    if (axis.runsInTime())
      figures.microbatches = axis.size;
    else
      figures.mesh.axes.push_back(axis);
  }
  figures.peakBytes = step->getAttrOfType<IntegerAttr>(attr::kArena).getInt();
  step.walk([&](Operation *op) {
    const int64_t runs = isa<MicrobatchesOp>(op->getParentOp()) ? figures.microbatches : 1;
    figures.flops += static_cast<double>(runs) * flopsOf(op);
    figures.seconds += static_cast<double>(runs) * secondsOf(op, Speeds());
    if (auto start = dyn_cast<StartOp>(op)) {
      std::vector<std::string> axes;
      for (const Axis &axis : start.getAxes().getValue().axes)
        axes.push_back(axis.name);
      figures.collectives[{start.getKind().str(), axes}].add(start, runs);
    } else if (auto bucket = dyn_cast<BucketOp>(op)) {
      figures.stateBytes += localBytes(bucket);
      figures.buckets.push_back(bucket);
    } else if (isa<MomentOp>(op)) {
      figures.stateBytes += localBytes(op->getResult(0));
    } else if (auto update = dyn_cast<AdamWOp>(op)) {
      figures.stateBytes += localBytes(update.getGradient());
    } else if (isa<AtenOp>(op) && op->hasAttr(attr::kFallback)) {
      figures.fallbacks.push_back(cast<AtenOp>(op));
    }
  });
  return figures;
}

static Json causesOf(const Traffic &traffic) {
  Json causes = Json::array();
  for (Cause cause : llvm::make_second_range(traffic.causes)) {
    Origin origin(cause.first.getLoc());
    Step step = cause.first.getStep();
    causes.push_back({{"location", origin.line},
                      {"module", origin.module},
                      {"from", step.from.str()},
                      {"to", step.to.str()},
                      {"count", cause.count},
                      {"bytes", cause.bytes}});
  }
  return causes;
}

static std::string toJson(const Figures &figures) {
  Json report = {{"world_size", figures.mesh.worldSize()},
                 {"mesh", Json::object()},
                 {"microbatches", figures.microbatches},
                 {"step_seconds", figures.seconds},
                 {"bubble", 0.0},
                 {"transposed", Json::array()},
                 {"stages", Json::array()},
                 {"collectives", Json::array()},
                 {"fallbacks", Json::array()},
                 {"parameters", Json::array()}};
  for (const Axis &axis : figures.mesh.axes)
    report["mesh"][axis.name] = axis.size;
  report["stages"].push_back({{"peak_bytes", figures.peakBytes},
                              {"state_bytes", figures.stateBytes},
                              {"flops", figures.flops}});
  for (const auto &[key, traffic] : figures.collectives)
    report["collectives"].push_back({{"kind", key.first},
                                     {"axes", key.second},
                                     {"count", traffic.count},
                                     {"bytes", traffic.bytes},
                                     {"causes", causesOf(traffic)}});
  for (AtenOp call : figures.fallbacks)
    report["fallbacks"].push_back(
        {{"op", call.getTarget().str()},
         {"location", Origin(call.getLoc()).line},
         {"bytes", call->getAttrOfType<IntegerAttr>(attr::kFallback).getInt()}});
  for (BucketOp bucket : figures.buckets)
    for (auto member : bucket.getMembers().getAsRange<MemberAttr>())
      report["parameters"].push_back({{"name", cast<StringAttr>(member.getNames()[0]).str()},
                                      {"placement", placementOf(member.getTensorType()).str()},
                                      {"unit", bucket.getName().str()},
                                      {"sharded", !bucket.getShardAxes().empty()}});
  return report.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

static std::string formatBytes(int64_t bytes) {
  static constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024)
    return std::to_string(bytes) + " B";
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit)
    amount /= 1024;
  return llvm::formatv("{0:F1} {1}", amount, kUnits.at(unit));
}

static void emitRemarks(const Figures &figures) {
  for (const auto &[key, traffic] : figures.collectives) {
    for (Cause cause : llvm::make_second_range(traffic.causes)) {
      Step step = cause.first.getStep();
      emitRemark(cause.first.getLoc())
          << key.first << " along " << llvm::join(key.second, ", ") << " turns " << step.from.str()
          << " into " << step.to.str() << "; " << cause.count << " a step, sending "
          << formatBytes(cause.bytes);
    }
  }
}

static void printSummary(const Figures &figures, raw_ostream &out) {
  const int64_t ranks = figures.mesh.worldSize();
  out << ranks << (ranks == 1 ? " rank (" : " ranks (") << figures.mesh.str() << ")";
  if (figures.microbatches > 1)
    out << ", " << figures.microbatches << " micro-batches";
  out << ". For each rank and step:\n"
      << "  memory          " << formatBytes(figures.peakBytes) << ", of which "
      << formatBytes(figures.stateBytes) << " weights, gradients and optimizer state\n"
      << llvm::formatv("  compute         {0:F3} GFLOP\n", figures.flops / 1e9);
  for (const auto &[key, traffic] : figures.collectives)
    out << llvm::formatv("  {0,-15} {1} along {2}, sending {3}\n", key.first, traffic.count,
                         llvm::join(key.second, ", "), formatBytes(traffic.bytes));
}

namespace {
struct WriteReport : impl::WriteReportBase<WriteReport> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp step = getOperation();
    if (!step->hasAttr(attr::kArena)) {
      step.emitError("has no arena; run --hp-plan-memory first");
      return signalPassFailure();
    }
    Figures figures = measure(step);
    if (!path.empty() && failed(writeFile(&getContext(), path, toJson(figures))))
      return signalPassFailure();
    if (explain)
      emitRemarks(figures);
    if (summary)
      printSummary(figures, llvm::errs());
    markAllAnalysesPreserved();
  }
};
} // namespace

} // namespace hp
