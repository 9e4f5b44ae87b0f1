#include "tools/hp-schedule/Formats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <set>

namespace hp::schedule {
namespace {

// In pixels.
constexpr double kLeft = 64, kRight = 24, kTop = 44, kBottom = 72, kRow = 28, kBox = 24;
constexpr double kNarrowest = 880, kWidest = 16000, kDigit = 6.5;

struct Style {
  std::string_view label;
  /// A rank's chunks take the two in turn. The block has only the first.
  std::array<std::string_view, 2> fills;
};

/// In the order of `Work`.
constexpr std::array<Style, 6> kStyles = {{
    {"forward", {"#a6cdf2", "#2c69a8"}},
    {"backward", {"#a9dfb6", "#27794a"}},
    {"weight gradients", {"#d7d0ee", "#6a55a8"}},
    {"transposed forward", {"#ffc766"}},
    {"recompute", {"#fff0b8"}},
    {"transposed backward", {"#f59d8a"}},
}};

const Style &styleOf(Work work) { return kStyles.at(static_cast<size_t>(work)); }

double widthOf(int64_t label) { return kDigit * static_cast<double>(std::to_string(label).size()); }

/// 1, 2 or 5 times a power of ten, and at least `least`.
double roundStep(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (double factor : {1, 2, 5})
    if (factor * power >= least)
      return factor * power;
  return 10 * power;
}

class Picture {
public:
  Picture(const Pipeline &pipeline, double leastSpan)
      : pipeline(pipeline), ranks(pipeline.timeline.ranks),
        span(std::max(leastSpan, pipeline.timeline.makespan())),
        axis(kTop + kRow * static_cast<double>(ranks.size())) {
    // Wide enough to number the forwards of the quickest stage.
    for (const std::vector<Job> &jobs : ranks)
      for (const Job &job : jobs)
        if (job.work == Work::Forward && job.end > job.start)
          width = std::max(width, (widthOf(job.microbatch) + 4) * span / (job.end - job.start));
    width = std::ceil(std::min(width, kWidest));
  }

  std::string draw() {
    add(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="sans-serif" font-size="11" fill="#1c1c1c">)",
        kLeft + width + kRight, axis + kBottom);
    add(R"(<rect width="100%" height="100%" fill="white"/>)");
    drawTitle();
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      drawRank(rank);
    drawAxis();
    drawLegend();
    add("</svg>");
    return std::move(text);
  }

private:
  template <typename... Values>
  void add(std::format_string<Values...> line, Values &&...values) {
    text += std::format(line, std::forward<Values>(values)...) + '\n';
  }

  double xOf(double time) const { return kLeft + width * (time / span); }

  void drawTitle() {
    std::string name = pipeline.schedule;
    if (const std::optional<Block> &block = pipeline.block)
      name += std::format(", transposed (share {}, backward {})", nameOf(*block->sharing),
                          block->isTrained ? nameOf(*block->backwardBy) : "none");
    add(R"(<text x="{}" y="26" font-size="14"><tspan font-weight="bold">{}</tspan>)"
        ": makespan {:.6g}, bubble {:.1f}%</text>",
        kLeft, name, pipeline.timeline.makespan(), 100 * pipeline.timeline.bubble());
  }

  void drawRank(size_t rank) {
    const double y = kTop + kRow * static_cast<double>(rank), baseline = y + kBox / 2 + 4;
    add(R"(<text x="{}" y="{}" text-anchor="end">rank {}</text>)", kLeft - 8, baseline, rank);
    add(R"(<rect x="{}" y="{}" width="{:.1f}" height="{}" fill="#eeeeee"/>)", kLeft, y,
        xOf(pipeline.timeline.makespan()) - kLeft, kBox);
    for (const Job &job : ranks[rank]) {
      if (job.end == job.start)
        continue;
      const double x = xOf(job.start), length = xOf(job.end) - x;
      const size_t shade = static_cast<size_t>(job.stage) / ranks.size() % 2;
      add(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" fill="{}" stroke="white">)"
          "<title>{} of stage {}, micro-batch {}: {:.6g} to {:.6g}</title></rect>",
          x, y, length, kBox, styleOf(job.work).fills.at(shade), styleOf(job.work).label, job.stage,
          job.microbatch, job.start, job.end);
      if (length >= widthOf(job.microbatch) + 1)
        add(R"(<text x="{:.1f}" y="{}" text-anchor="middle" font-size="10"{}>{}</text>)",
            x + length / 2, baseline, shade == 1 ? R"( fill="white")" : "", job.microbatch);
    }
  }

  void drawAxis() {
    constexpr double kLeastDistance = 60;
    const double step = roundStep(span * (kLeastDistance / width));
    add(R"(<path d="M{} {}h{}" stroke="#777777"/>)", kLeft, axis + 2, width);
    add(R"(<text x="{}" y="{}" text-anchor="end">time</text>)", kLeft - 14, axis + 19);
    for (int tick = 0; tick * step <= span; ++tick) {
      const double x = xOf(tick * step);
      add(R"(<path d="M{:.1f} {}v5" stroke="#777777"/>)", x, axis + 2);
      add(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.6g}</text>)", x, axis + 19,
          tick * step);
    }
  }

  void drawLegend() {
    std::set<Work> shown;
    for (const std::vector<Job> &jobs : ranks)
      for (const Job &job : jobs)
        if (job.end > job.start)
          shown.insert(job.work);
    double x = kLeft;
    auto entry = [&](std::string_view fill, std::string_view label) {
      add(R"(<rect x="{}" y="{}" width="12" height="12" fill="{}"/>)", x, axis + 32, fill);
      add(R"(<text x="{}" y="{}">{}</text>)", x + 17, axis + 42, label);
      x += 30 + kDigit * static_cast<double>(label.size());
    };
    for (Work work : shown)
      entry(styleOf(work).fills[0], styleOf(work).label);
    entry("#eeeeee", "idle");
    add(R"(<text x="{}" y="{}" fill="#555555">Numbers are micro-batches.{}</text>)", kLeft,
        axis + 61,
        pipeline.cuts.size() >= ranks.size() ? " A rank's chunks are light and dark in turn." : "");
  }

  const Pipeline &pipeline;
  const std::vector<std::vector<Job>> &ranks;
  const double span;
  /// Where the rows end, and how long they are.
  const double axis;
  double width = kNarrowest;
  std::string text;
};

} // namespace

std::string toSvg(const Pipeline &pipeline, double span) { return Picture(pipeline, span).draw(); }

} // namespace hp::schedule
