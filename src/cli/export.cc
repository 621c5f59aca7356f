#include "graft/export.h"

#include "api/export_facts.h"
#include "base/units.h"
#include "cli/command.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

std::string as_text(const ExportOptions& options, const ExportResult& result) {
  std::string text =
      fmt::format("Wrote {} ({})\n", options.output.string(), format_bytes(result.weight_bytes));
  if (result.modelfile.empty()) return text;
  return text + fmt::format("For Ollama: ollama create NAME -f {}\n", result.modelfile.string());
}

}  // namespace

void run_export(Flags& flags, Console& console) {
  config::ExportCommand given;
  flags.parse(given);
  ExportOptions& options = given.options;

  SignalWatcher signals;
  options.go_on = [&signals] {
    // Until the first question there is nothing to clear away.
    signals.defer_stops();
    return !signals.stop_requested();
  };
  const Model model = Model::open(given.model, console, given.model_options);
  if (!given.adapter.empty()) options.adapter = Adapter::open(given.adapter, model, console);
  const std::optional<ExportResult> result = export_model(model, options, console);
  if (!result) throw Stopped("Stopped; nothing was written.");
  if (given.json) return console.print(dump_json(export_facts(options, *result)) + "\n");
  console.print_text(as_text(options, *result));
}

}  // namespace graft::cli
