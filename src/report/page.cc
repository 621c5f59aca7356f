#include "report/page.h"

#include <fmt/core.h>

#include "report/chart.h"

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
