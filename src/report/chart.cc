#include "report/chart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace graft {
namespace {

constexpr double kWidth = 460;
constexpr double kHeight = 220;
constexpr double kLeft = 58;
constexpr double kRight = kWidth - 18;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 24;
constexpr std::size_t kMaxDots = 30;

/// From 0 to a round number, in about five round steps.
struct Axis {
  double tick = 1;
  int ticks = 1;

  Axis(double largest, double min_tick) {
    if (!(largest > 0)) return;
    const double rough = std::max(largest / 5, min_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= rough) tick = factor * power;
    }
    ticks = static_cast<int>(std::ceil(largest / tick));
  }

  double fraction(double value) const { return std::max(value, 0.0) / (tick * ticks); }
};

}  // namespace

std::string draw_chart(std::string_view title, const Series& series, double last_step) {
  const std::span<const Series::Bucket> buckets = series.buckets();
  const Axis across(last_step, 1);
  const Axis up(std::ranges::max(buckets, {}, &Series::Bucket::highest).highest, 0);
  const auto x = [&](double step) { return std::lerp(kLeft, kRight, across.fraction(step)); };
  const auto y = [&](double value) { return std::lerp(kBottom, kTop, up.fraction(value)); };
  const auto place = [&](double step, double value) {
    return fmt::format("{:.1f},{:.1f} ", x(step), y(value));
  };

  std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", kWidth,
                                kHeight, title);
  for (int i = 0; i <= up.ticks; ++i) {
    svg += fmt::format(R"(<path class="grid" d="M{0} {1:.1f}H{2}"/>)"
                       R"(<text class="value" x="{0}" y="{1:.1f}" dx="-6" dy="4">{3:.6g}</text>)",
                       kLeft, y(i * up.tick), kRight, i * up.tick);
  }
  for (int i = 0; i <= across.ticks; ++i) {
    svg += fmt::format(R"(<text class="step" x="{:.1f}" y="{}">{:.0f}</text>)", x(i * across.tick),
                       kHeight - 6, i * across.tick);
  }
  std::string line;
  std::string band;
  std::string dots;
  for (const auto& [step, mean, lowest, highest, points] : buckets) {
    line += place(step, mean);
    band = place(step, lowest) + band + place(step, highest);
    if (buckets.size() > kMaxDots) continue;
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>Step {:.0f}: {:.5g}</title></circle>)",
        x(step), y(mean), step, mean);
  }
  if (series.is_merged()) svg += fmt::format(R"(<polygon points="{}"/>)", band);
  return svg + fmt::format(R"(<polyline points="{}"/>{}</svg>)", line, dots);
}

}  // namespace graft
