#include "report/page.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <string_view>

#include "report/series.h"

namespace graft {
namespace {

constexpr std::string_view kHead = R"(<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --accent: #2f7fd1; --faint: #8883; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere; }
h1 { margin-bottom: 0; }
h2 { margin-top: 2.2rem; font-size: 1.15rem; }
dl { display: grid; grid-template-columns: repeat(auto-fill, minmax(8rem, 1fr)); gap: .8rem; }
dt, th, header p { color: GrayText; }
dt, th { font-size: .85rem; font-weight: normal; text-align: left; }
dd { margin: 0; }
#results dd { font-size: 1.3rem; }
#charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr));
  gap: 1.2rem; }
figure { margin: 0; }
figcaption { font-weight: 600; }
svg text { fill: GrayText; font-size: 11px; }
.value { text-anchor: end; }
.step { text-anchor: middle; }
.grid { stroke: var(--faint); }
polyline { fill: none; stroke: var(--accent); stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: var(--accent); opacity: .2; }
circle { fill: var(--accent); }
table { width: 100%; border-collapse: collapse; table-layout: fixed; }
th:first-child { width: 37%; }
th, td { padding: .5rem; border-bottom: 1px solid var(--faint); vertical-align: top; }
td div { white-space: pre-wrap; max-height: 16rem; overflow-y: auto; unicode-bidi: plaintext; }
</style>
)";

std::string html_text(std::string_view text) {
  std::string markup;
  for (const char letter : text) {
    if (std::string_view("&<>\"'\r").find(letter) == std::string_view::npos) {
      markup += letter;
    } else {
      markup += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return markup;
}

std::string fact_list(std::string_view id, const Facts& facts) {
  std::string list = fmt::format("<dl id=\"{}\">\n", id);
  for (const auto& [name, value] : facts) {
    list += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>\n", html_text(name), html_text(value));
  }
  return list + "</dl>\n";
}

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

/// An SVG element that plots `series`, which is not empty, from step 0 to `last_step`. Merged
/// points show as their mean, over a band of their range, so that a spike stays in sight. `title`
/// is markup.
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

std::string chart_grid(const RunSummary& run, const RunHistory& history) {
  std::string grid = "<h2>By step</h2>\n<div id=\"charts\">\n";
  const auto add = [&](std::string_view title, const Series& series) {
    if (series.buckets().empty()) return;
    grid += fmt::format("<figure><figcaption>{}</figcaption>{}</figure>\n", title,
                        draw_chart(title, series, static_cast<double>(run.total_steps)));
  };
  add("Loss", history.loss);
  add("Validation loss", history.eval_loss);
  add("Gradient norm", history.grad_norm);
  add("Learning rate", history.learning_rate);
  add("Tokens/s", history.speed.buckets().empty() ? history.speed_with_validation : history.speed);
  add("Load-balancing loss", history.aux_loss);
  return grid + "</div>\n";
}

std::string sample_table(const SampleAnswers& samples) {
  if (samples.note.empty()) return "";
  std::string table = fmt::format("<h2>Sample answers</h2>\n<p>{}</p>\n", html_text(samples.note));
  if (samples.rows.empty()) return table;
  table += "<table>\n<thead><tr><th>Prompt<th>In the data<th>Before<th>After</thead>\n<tbody>\n";
  for (const SampleAnswer& row : samples.rows) {
    table += "<tr>";
    for (const std::string* cell : {&row.prompt, &row.expected, &row.before, &row.after}) {
      table += fmt::format("<td><div>{}</div></td>", html_text(*cell));
    }
    table += "</tr>\n";
  }
  return table + "</tbody></table>\n";
}

}  // namespace

std::string report_page(const RunSummary& run, const RunHistory& history,
                        const SampleAnswers& samples, bool result_is_current) {
  return fmt::format(
             "<!doctype html>\n{0}\n{1}<title>{2}</title>\n"
             "<header><h1>{2}</h1><p>{3} {4}, trained on {5}{6}</p></header>\n",
             kWrittenByGraft, kHead, html_text(run.name),
             run.is_adapter ? "A LoRA adapter for" : "All weights of", html_text(run.model),
             html_text(run.data),
             result_is_current ? ""
                               : ". This step is only in saves/. A model in this folder is of the "
                                 "step that README.md gives.") +
         fact_list("results", results_of(run, history)) + chart_grid(run, history) +
         sample_table(samples) + "<h2>The run</h2>\n" + fact_list("facts", run.facts) +
         "<h2>Settings</h2>\n" + fact_list("settings", run.settings) + "</html>\n";
}

}  // namespace graft
