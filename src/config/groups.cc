#include "config/groups.h"

#include "platform/error.h"
#include "platform/process.h"

namespace graft::config {

void add_model(RunSchema run, std::string& model, ModelOptions& o) {
  run.add(kInput, "MODEL", model, "A folder, a GGUF file, org/name[:file.gguf] or a result")
      .required()
      .recorded_if(false);
  run.add(kFree, "--allow-other-base", o.allow_other_base,
          "Accept an adapter that was trained on another model");
}

Option& add_data_paths(RunSchema run, DataOptions& o, std::string_view usage) {
  return run.add(kInput, usage, paths(o.path, o.more_paths),
                 "Files, folders, patterns, hf:ORG/NAME[:CONFIG], or - for standard input");
}

void add_row_options(RunSchema run, DataOptions& o) {
  run.section("Rows");
  run.add(kInput, "--split NAME", o.split, "The split of a folder or a hub dataset")
      .by_default("train on the hub");
  run.add(kInput, "--split-by", choice(o.split_by, "|line|paragraph|file"), "One row of plain text")
      .by_default("file for Markdown and in a folder; else line");
  run.add(kInput, "--encoding NAME", o.encoding, "The encoding of files without a byte-order mark")
      .by_default("UTF-8");
  run.add(kInput, "--prompt-column NAME", o.prompt_column, "The field that holds the prompt");
  run.add(kInput, "--completion-column NAME", o.completion_column, "The field with the answer");
  run.add(kInput, "--prompt-template TEXT", o.prompt_template,
          R"(Build the prompt from fields, as in '{context}\n\n{question}')");
  run.add(kInput, "--ignore-fields A,B", names(o.ignore_fields),
          "Fields of a row or a message to ignore");
  run.add(kInput, "--raw", o.raw, "Use no chat template");
  run.add(kInput, "--skip-bad-rows", o.skip_bad_rows, "Skip and count broken rows");
}

void add_max_length(RunSchema run, DataOptions& o) {
  run.add(kInput, "--max-length N", o.max_length, "The max tokens in a sequence")
      .by_default("8192, or the model's limit if less");
}

void add_chat_options(RunSchema run, ChatOptions& o) {
  run.section("Conversations");
  run.add(kInput, "--system TEXT", o.system, "A system message for conversations that have none");
  run.add(kInput, "--chat-template FILE", o.template_file, "A Jinja template to use");
  run.add(kInput, "--chat-template-kwargs JSON", o.template_kwargs,
          R"(Template variables, such as '{"enable_thinking": false}')");
  run.add(kInput, "--allow-dropped PART,...", names(o.allow_dropped),
          "What the template may leave out: system, tools, text, reasoning, calls, results")
      .in_python("DroppedPart | Sequence[DroppedPart]");
  run.add(kInput, "--no-saved-prompt", inverted(o.saved_prompt),
          "Leave out a result's system message, variables, prompt template and raw mode")
      .recorded_if(false);
}

void add_threads(RunSchema run, int& threads) {
  // 0 is only the struct's way to leave it unset.
  const auto set = [&threads](std::string_view text) {
    read_value(text, threads);
    if (threads < 1 || threads > 1024) refuse_value(text, "1 to 1024");
  };
  run.add(kFree, "--threads N", Field{"int", set}, "CPU threads, from 1 to 1024")
      .by_default("the cores that this process may use");
}

void add_runtime_options(RunSchema run, RuntimeOptions& o) {
  run.section("Hardware");
  run.add(kFree, "--device", choice(o.device, "auto|cpu|cuda"), "Where the model runs");
  run.add(kFree, "--precision", choice(o.precision, "auto|f32|bf16|int8|fp8"),
          "The type of the matmuls' inputs");
  add_threads(run, o.threads);
  run.add(kFixed, "--quantize", choice(o.quantize, "|q8_0|q4_k|nf4"),
          "Quantise the frozen weights while loading; in training, that is QLoRA");
  run.add(kFixed, "--recompute", choice(o.recompute, "as-converted|as-forward"),
          "as-converted rounds norms as an export to GGUF does")
      .null_if(o.recompute == Recompute::AsForward);
}

void add_fabric(RunSchema run, Fabric& fabric) {
  run.add(kFree, "--fabric", choice(fabric, "auto|efa|verbs|tcp|shm"),
          "libfabric's provider; auto is the first of efa, verbs and tcp");
}

void add_eval_options(Schema& schema, EvalOptions& o) {
  schema.add("--exact-match", o.exact_match, "Also compare greedy answers with the rows' own");
  add_max_length(schema, o.data);
  add_row_options(schema, o.data);
}

void add_export_options(Schema& schema, ExportOptions& o) {
  schema.add("--output OUT", o.output, "The file to write, or for hf and peft the folder")
      .required();
  schema
      .add("--format", choice(o.format, "gguf|hf|gguf-adapter|peft"),
           "gguf and hf merge the adapter into the model")
      .required();
  schema.add("--type", choice(o.type, "f32|f16|bf16|q8_0|q4_0|q4_k_m|source"), "The weights' type")
      .by_default("the narrowest that keeps the fine-tune; f32 for an adapter");
  schema
      .add("--recompute", choice(o.recompute, "as-converted|as-forward"),
           "as-converted rounds values computed from f16 as llama.cpp's converter does")
      .by_default("as-converted");
  schema.add("--shard-size SIZE", size(o.shard_bytes), "For hf, the max size of a file of weights")
      .by_default("5GB");
  schema.add("--overwrite", o.overwrite, "Replace an earlier export");
}

void add_sampling_options(Schema& schema, SamplingOptions& o) {
  schema.section("Sampling");
  schema.add("--max-tokens N", o.max_tokens, "The max tokens in an answer").in(at_least(1));
  schema.add("--temperature T", o.temperature, "0 is greedy decoding").in(at_least(0));
  schema.add("--top-k K", o.top_k, "Sample from the K most likely tokens; 0 for all")
      .in(at_least(0));
  schema.add("--top-p P", o.top_p, "Sample from the most likely tokens that add up to P")
      .in({"above 0 and at most 1", [](double p) { return p > 0 && p <= 1; }});
  schema.add("--min-p P", o.min_p, "Drop tokens less likely than this fraction of the top one")
      .in(from_to(0, 1));
  schema.add("--seed S", o.seed, "The seed for sampling");
  schema
      .add("--repetition-penalty R", o.repetition_penalty,
           "Above 1, discourage tokens that the prompt or the answer has")
      .in(in_f32(above_zero()));
  schema.add("--stop TEXT", texts(o.stop), "End the answer before this text");
  schema.add("--json-schema JSON", o.json_schema, "A JSON Schema that each answer must match");
}

void add_logprobs(Schema& schema, SamplingOptions& o) {
  schema.add("--logprobs", o.logprobs, "With --json, add each token's log-probability");
}

void check_sampling(SamplingOptions options) {
  Schema schema;
  add_sampling_options(schema, options);
  schema.check_ranges();
}

void warn_of_unused(Schema& schema, const SamplingOptions& o, Reporter& reporter) {
  for (const char* name : {"top-k", "top-p", "min-p", "seed"}) {
    if (o.temperature > 0 || !schema.given(name)) continue;
    reporter.warning(
        format_message("{} has no effect unless @temperature is above 0", option(name)));
  }
}

std::string admin_key() { return environment("GRAFT_ADMIN_KEY", environment("GRAFT_API_KEY")); }

}  // namespace graft::config
