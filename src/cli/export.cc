#include "graft/export.h"

#include "base/error.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/common_flags.h"
#include "cli/signals.h"

namespace graft::cli {
namespace {

void add_output_flags(Flags& flags, ExportOptions& options) {
  flags.add("--output OUT", options.output, "The file to write, or for hf and peft the folder")
      .also("-o")
      .required();
  flags
      .add_choice("--format", options.format,
                  {{"gguf", ExportFormat::Gguf},
                   {"hf", ExportFormat::HuggingFace},
                   {"gguf-adapter", ExportFormat::GgufAdapter},
                   {"peft", ExportFormat::Peft}},
                  "The first two merge the adapter")
      .required();
  flags.add_choice("--type", options.type,
                   {{"f32", ExportType::F32},
                    {"f16", ExportType::F16},
                    {"bf16", ExportType::BF16},
                    {"q8_0", ExportType::Q8_0},
                    {"q4_0", ExportType::Q4_0},
                    {"q4_k_m", ExportType::Q4_K_M}},
                   "The type of the weights (the source's; f32 for gguf-adapter)");
  flags.add_choice(
      "--recompute", options.recompute,
      {{"as-converted", Recompute::AsConverted}, {"as-forward", Recompute::AsForward}},
      "Whether values computed from f16 are rounded as llama.cpp's converter does (as-converted)");
  flags.add_action(
      "--shard-size SIZE",
      [&options](std::string_view text) { options.shard_bytes = parse_bytes(text); },
      "For hf, the most that a file of weights holds (5GB)");
  flags.add("--overwrite", options.overwrite, "Replace an earlier export");
}

std::string as_json(const ExportOptions& options, const ExportResult& result) {
  const std::optional<MergeRounding>& rounding = result.rounding;
  const Json facts = {
      {"output", options.output.string()},
      {"weight_bytes", result.weight_bytes},
      {"modelfile", result.modelfile.empty() ? Json() : Json(result.modelfile.string())},
      {"change_lost", rounding ? Json(rounding->lost) : Json()},
      {"noise", rounding ? Json(rounding->noise) : Json()}};
  return dump_json(facts) + "\n";
}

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
  add_output_flags(flags, options);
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
  const Model model = Model::open(source.model, console);
  if (!source.adapter.empty()) options.adapter = Adapter::open(source.adapter, model, console);
  const std::optional<ExportResult> result = export_model(model, options, console);
  if (!result) throw Stopped("Stopped; nothing was written.");
  if (json) {
    console.print(as_json(options, *result));
  } else {
    console.print_text(as_text(options, *result));
  }
}

}  // namespace graft::cli
