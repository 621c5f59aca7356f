#include "graft/export.h"

#include "base/units.h"
#include "cli/command.h"
#include "cli/common_flags.h"
#include "cli/export_flags.h"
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
  EngineFlags source;
  ExportOptions options;
  bool json = false;
  add_model_argument(flags, source.model);
  source.add_adapter(flags);
  add_export_flags(flags, options);
  flags.add("--json", json, "Print one JSON object");
  add_threads_flag(flags, options.threads);
  add_chat_flags(flags, options.chat);
  flags.parse();

  SignalWatcher signals;
  options.go_on = [&signals] {
    // Until the first question there is nothing to clear away.
    signals.defer_stops();
    return !signals.stop_requested();
  };
  const Model model = Model::open(source.model, console, source.model_options);
  if (!source.adapter.empty()) options.adapter = Adapter::open(source.adapter, model, console);
  const std::optional<ExportResult> result = export_model(model, options, console);
  if (!result) throw Stopped("Stopped; nothing was written.");
  if (json) {
    console.print(export_as_json(options, *result));
  } else {
    console.print_text(as_text(options, *result));
  }
}

}  // namespace graft::cli
