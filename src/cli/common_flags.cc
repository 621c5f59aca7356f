#include "cli/common_flags.h"

#include <cstdlib>

#include "platform/error.h"

namespace graft::cli {
namespace {

constexpr int kMaxThreads = 1024;

/// A flag for a number that `allowed` must accept. `range` says which those are.
template <class Number, class Predicate>
void add_in_range(Flags& flags, std::string_view usage, Number& target, Predicate allowed,
                  std::string range, std::string_view help) {
  const auto set = [&target, allowed, range = std::move(range)](std::string_view text) {
    read_value(text, target);
    if (!allowed(target)) refuse_value(text, range);
  };
  flags.add_action(usage, set, help);
}

}  // namespace

void add_model_argument(Flags& flags, std::string& model) {
  flags.add("MODEL", model, "A folder, a GGUF file, org/name[:file.gguf] on the hub, or a result")
      .required();
}

void add_other_base_flag(Flags& flags, ModelOptions& options) {
  flags.add("--allow-other-base", options.allow_other_base,
            "Accept an adapter that was trained on another model");
}

Flag& add_data_paths(Flags& flags, std::string_view usage, DataOptions& data,
                     std::string_view help) {
  const auto add = [&data](std::string_view text) {
    read_value(text, data.path.empty() ? data.path : data.more_paths.emplace_back());
  };
  return flags.add_action(usage, add, help).path_list();
}

void add_data_argument(Flags& flags, DataOptions& data) {
  add_data_paths(flags, "DATA", data,
                 "Files, folders, patterns, hf:ORG/NAME[:CONFIG], or - for standard input")
      .required();
}

void add_row_flags(Flags& flags, DataOptions& data) {
  flags.section("Files");
  flags.add("--split NAME", data.split,
            "The split of a folder or a hub dataset (train on the hub)");
  flags.add_choice(
      "--split-by", data.split_by,
      {{"line", SplitBy::Line}, {"paragraph", SplitBy::Paragraph}, {"file", SplitBy::File}},
      "One row of plain text (file for Markdown and in a folder; else line)");
  flags.add("--encoding NAME", data.encoding, "Of files without a byte-order mark (UTF-8)");
  flags.section("Rows");
  flags.add("--prompt-column NAME", data.prompt_column, "The field that holds the prompt");
  flags.add("--completion-column NAME", data.completion_column, "The field that holds the answer");
  flags.add("--prompt-template TEXT", data.prompt_template,
            R"(Build the prompt from fields, as in '{context}\n\n{question}')");
  add_list_flag(flags, "--ignore-fields A,B", data.ignore_fields,
                "Fields, of a row or a message, that mean nothing");
  flags.add("--raw", data.raw, "Use no chat template");
  flags.add("--skip-bad-rows", data.skip_bad_rows, "Skip and count broken rows");
}

void add_max_length_flag(Flags& flags, DataOptions& data) {
  flags.add("--max-length N", data.max_length, "The longest sequence (8192, or the model's limit)");
}

void add_chat_flags(Flags& flags, ChatOptions& chat) {
  flags.section("Conversations");
  flags.add("--system TEXT", chat.system, "A system message for conversations that have none");
  flags.add("--chat-template FILE", chat.template_file, "A Jinja template to use");
  flags.add("--chat-template-kwargs JSON", chat.template_kwargs,
            R"(Template variables, such as {"enable_thinking": false})");
  add_list_flag(flags, "--allow-dropped PART,...", chat.allow_dropped,
                "What the template may leave out: system, tools, text, reasoning, calls, results");
  const auto leave_out = [&chat](std::string_view text) {
    bool off = false;
    read_value(text, off);
    chat.saved_prompt = !off;
  };
  flags.add_action("--no-saved-prompt", leave_out,
                   "Leave out a result's system message, variables, prompt template and raw mode");
}

void add_threads_flag(Flags& flags, int& threads) {
  add_in_range(
      flags, "--threads N", threads, [](int count) { return count >= 1 && count <= kMaxThreads; },
      fmt::format("1 to {}", kMaxThreads), "Threads (the cores that this process may use)");
}

void add_runtime_flags(Flags& flags, RuntimeOptions& runtime) {
  flags.section("Hardware");
  flags.add_choice("--device", runtime.device,
                   {{"auto", Device::Auto}, {"cpu", Device::Cpu}, {"cuda", Device::Cuda}},
                   "Where the model runs (auto)");
  flags.add_choice("--precision", runtime.precision,
                   {{"auto", Precision::Auto},
                    {"f32", Precision::F32},
                    {"bf16", Precision::BF16},
                    {"int8", Precision::Int8},
                    {"fp8", Precision::FP8}},
                   "The type of the matrix products' inputs (auto)");
  add_threads_flag(flags, runtime.threads);
  flags.section("Weights");
  flags.add_choice("--quantize", runtime.quantize,
                   {{"q8_0", Quantize::Q8_0}, {"q4_k", Quantize::Q4_K}, {"nf4", Quantize::NF4}},
                   "Quantise the frozen weights while loading");
  flags.add_choice("--recompute", runtime.recompute,
                   {{"as-forward", Recompute::AsForward}, {"as-converted", Recompute::AsConverted}},
                   "as-converted rounds norms as an export to GGUF does (as-forward)");
}

void add_sampling_flags(Flags& flags, SamplingOptions& sampling) {
  flags.section("Sampling");
  add_in_range(
      flags, "--max-tokens N", sampling.max_tokens, [](auto count) { return count >= 1; },
      "1 or more", "The longest answer (512)");
  add_in_range(
      flags, "--temperature T", sampling.temperature, [](double value) { return value >= 0; },
      "0 or more", "0 takes the likeliest token (0)");
  add_in_range(
      flags, "--top-p P", sampling.top_p, [](double share) { return share > 0 && share <= 1; },
      "a share above 0 and at most 1", "Draw from the likeliest tokens that add up to P (1)");
  add_in_range(
      flags, "--top-k K", sampling.top_k, [](auto count) { return count >= 0; }, "0 or more",
      "Draw from the K likeliest tokens (0: all)");
  flags.add("--seed S", sampling.seed, "The seed of the draws (0)");
}

void check_sampling_flags(const Flags& flags, const SamplingOptions& sampling, Reporter& reporter) {
  if (sampling.temperature > 0) return;
  for (const char* name : {"--top-p", "--top-k", "--seed"}) {
    if (flags.given(name)) {
      reporter.warning(fmt::format("{} has no effect unless --temperature is above 0", name));
    }
  }
}

void EngineFlags::add_adapter(Flags& flags) {
  flags.add("--adapter DIR", adapter, "A PEFT folder or a GGUF adapter to apply");
  add_other_base_flag(flags, model_options);
}

void EngineFlags::add_options(Flags& flags) {
  add_chat_flags(flags, options.chat);
  add_runtime_flags(flags, options.runtime);
}

Engine EngineFlags::open(Reporter& reporter) const {
  const Model base = Model::open(model, reporter, model_options);
  EngineOptions chosen = options;
  if (!adapter.empty()) chosen.adapter = Adapter::open(adapter, base, reporter);
  return Engine(base, chosen, reporter);
}

void add_fabric_flag(Flags& flags, Fabric& fabric) {
  flags.add_choice("--fabric", fabric,
                   {{"auto", Fabric::Auto},
                    {"efa", Fabric::Efa},
                    {"verbs", Fabric::Verbs},
                    {"tcp", Fabric::Tcp},
                    {"shm", Fabric::Shm}},
                   "libfabric's provider (auto: the first of efa, verbs and tcp)");
}

void add_list_flag(Flags& flags, std::string_view usage, std::vector<std::string>& items,
                   std::string_view help) {
  const auto add = [&items](std::string_view text) {
    std::vector<std::string> more;
    read_value(text, more);
    items.insert(items.end(), more.begin(), more.end());
  };
  flags.add_action(usage, add, help).repeatable();
}

std::string from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string admin_key() {
  const std::string own = from_environment("GRAFT_ADMIN_KEY");
  return own.empty() ? from_environment("GRAFT_API_KEY") : own;
}

}  // namespace graft::cli
