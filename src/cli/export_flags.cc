#include "cli/export_flags.h"

#include "base/json.h"
#include "base/units.h"

namespace graft::cli {

void add_converter_recompute_flag(Flags& flags, std::optional<Recompute>& recompute) {
  flags.add_choice(
      "--recompute", recompute,
      {{"as-converted", Recompute::AsConverted}, {"as-forward", Recompute::AsForward}},
      "Whether values computed from f16 are rounded as llama.cpp's converter does (as-converted)");
}

void add_export_flags(Flags& flags, ExportOptions& options) {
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
                    {"q4_k_m", ExportType::Q4_K_M},
                    {"source", ExportType::Source}},
                   "The type of the weights (the narrowest that keeps the fine-tune)");
  add_converter_recompute_flag(flags, options.recompute);
  flags.add_action(
      "--shard-size SIZE",
      [&options](std::string_view text) { options.shard_bytes = parse_bytes(text); },
      "For hf, the most that a file of weights holds (5GB)");
  flags.add("--overwrite", options.overwrite, "Replace an earlier export");
}

std::string export_as_json(const ExportOptions& options, const ExportResult& result) {
  const std::optional<MergeRounding>& rounding = result.rounding;
  const Json facts = {
      {"output", options.output.string()},
      {"weight_bytes", result.weight_bytes},
      {"modelfile", result.modelfile.empty() ? Json() : Json(result.modelfile.string())},
      {"change_lost", rounding ? Json(rounding->lost) : Json()},
      {"noise", rounding ? Json(rounding->noise) : Json()}};
  return dump_json(facts) + "\n";
}

}  // namespace graft::cli
