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
constexpr std::size_t kMostPoints = 200;
constexpr std::size_t kMostDots = 30;

/// From 0 to a round number, in about five round steps.
struct Axis {
  double tick = 1;
  int ticks = 1;

  Axis(double largest, double least_tick) {
    if (!(largest > 0)) return;
    const double rough = std::max(largest / 5, least_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1}) {
      if (factor * power >= rough) tick = factor * power;
    }
    ticks = static_cast<int>(std::ceil(largest / tick));
  }

  double share(double value) const { return std::max(value, 0.0) / (tick * ticks); }
};

struct Bucket {
  ChartPoint mean;
  double lowest = 0;
  double highest = 0;
};

std::vector<Bucket> make_buckets(std::span<const ChartPoint> points) {
  const std::size_t count = std::min(points.size(), kMostPoints);
  std::vector<Bucket> buckets;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t first = i * points.size() / count;
    const auto part = points.subspan(first, (i + 1) * points.size() / count - first);
    const auto [lowest, highest] = std::ranges::minmax(part, {}, &ChartPoint::value);
    Bucket& bucket = buckets.emplace_back(Bucket{{}, lowest.value, highest.value});
    for (const ChartPoint& point : part) {
      bucket.mean.step += point.step / static_cast<double>(part.size());
      bucket.mean.value += point.value / static_cast<double>(part.size());
    }
  }
  return buckets;
}

}  // namespace

std::string draw_chart(std::string_view title, const std::vector<ChartPoint>& points,
                       double last_step) {
  const Axis across(last_step, 1);
  const Axis up(std::ranges::max(points, {}, &ChartPoint::value).value, 0);
  const auto x = [&](double step) { return std::lerp(kLeft, kRight, across.share(step)); };
  const auto y = [&](double value) { return std::lerp(kBottom, kTop, up.share(value)); };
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
  for (const auto& [mean, lowest, highest] : make_buckets(points)) {
    line += place(mean.step, mean.value);
    band = place(mean.step, lowest) + band + place(mean.step, highest);
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>Step {:.0f}: {:.5g}</title></circle>)",
        x(mean.step), y(mean.value), mean.step, mean.value);
  }
  if (points.size() > kMostPoints) svg += fmt::format(R"(<polygon points="{}"/>)", band);
  return svg + fmt::format(R"(<polyline points="{}"/>{}</svg>)", line,
                           points.size() <= kMostDots ? dots : "");
}

}  // namespace graft
