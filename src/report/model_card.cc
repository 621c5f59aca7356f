#include "report/model_card.h"

#include <fmt/core.h>

#include <cctype>

#include "base/json.h"

namespace graft {
namespace {

// Every mark that could begin markup, a link or another cell becomes a character reference.
std::string markdown_text(std::string_view text) {
  std::string shown;
  for (const unsigned char letter : text) {
    const bool is_mark =
        letter < ' ' || std::string_view("\\`*_[]<>&|#!~$:@").find(static_cast<char>(letter)) !=
                            std::string_view::npos;
    const bool is_inside_word =
        letter == '_' && !shown.empty() && std::isalnum(shown.back() & 0xFF) != 0;
    if (is_mark && !is_inside_word) {
      shown += fmt::format("&#{};", static_cast<int>(letter));
    } else {
      shown += static_cast<char>(letter);
    }
  }
  return shown;
}

std::string markdown_table(std::string_view heading, const Facts& facts) {
  std::string table = fmt::format("\n## {}\n\n| | |\n|---|---|\n", heading);
  for (const auto& [name, value] : facts) {
    table += fmt::format("| {} | {} |\n", markdown_text(name), markdown_text(value));
  }
  return table;
}

std::string front_matter(const RunSummary& run) {
  // A JSON string is one in YAML too.
  return fmt::format("---\n{}library_name: {}\npipeline_tag: text-generation\ntags: [{}]\n---\n",
                     run.model_is_on_hub ? "base_model: " + dump_json(run.model) + "\n" : "",
                     run.is_adapter ? "peft" : "transformers",
                     run.is_adapter ? "graft, sft, lora" : "graft, sft");
}

std::string usage_section(const RunSummary& run) {
  const std::string command =
      "\n## Use\n\n`FOLDER` is this folder.\n\n```sh\ngraft chat FOLDER\n```\n";
  const char* code = "transformers.AutoModelForCausalLM.from_pretrained(\"FOLDER\")";
  if (run.is_adapter) code = "peft.AutoPeftModelForCausalLM.from_pretrained(\"FOLDER\")";
  // PEFT cannot open a GGUF file as the base.
  if (run.is_adapter && run.model.ends_with(".gguf")) {
    code = "peft.PeftModel.from_pretrained(original, \"FOLDER\")  # the GGUF file's original";
  }
  return fmt::format("{}\n```python\nmodel = {}\n```\n", command, code);
}

}  // namespace

std::string model_card(const RunSummary& run, const RunHistory& history) {
  return fmt::format("{}{}\n\n# {}\n\n{} {}, trained with Graft on {}.\n", front_matter(run),
                     kWrittenByGraft, markdown_text(run.name),
                     run.is_adapter ? "A LoRA adapter for" : "All weights of",
                     markdown_text(run.model), markdown_text(run.data)) +
         usage_section(run) + markdown_table("Results", results_of(run, history)) +
         markdown_table("The run", run.facts) + markdown_table("Settings", run.settings);
}

}  // namespace graft
