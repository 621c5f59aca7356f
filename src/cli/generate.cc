#include <algorithm>

#include "api/row_answers.h"
#include "base/strings.h"
#include "cli/command.h"
#include "cli/json_text.h"
#include "platform/error.h"
#include "platform/file.h"

namespace graft::cli {
namespace {

constexpr std::size_t kMaxPipedPromptBytes = 64'000'000;

std::string piped_text() {
  std::string text = read_file("/dev/stdin", kMaxPipedPromptBytes);
  if (text.ends_with('\n')) text.resize(text.size() - (text.ends_with("\r\n") ? 2 : 1));
  return text;
}

Prompt typed_prompt(Engine& engine, const std::string& text, bool raw) {
  if (raw) return engine.raw_prompt(text);
  const Message message{"user", text};
  return engine.chat_prompt({&message, 1});
}

std::string as_json(const Completion& answer, bool logprobs) {
  Json line;
  if (answer.row > 0) line["row"] = answer.row;
  line.update(Json{{"text", answer.text}, {"token_ids", answer.token_ids}});
  if (logprobs) line["logprobs"] = json_floats(answer.logprobs);
  if (answer.error.empty()) line["finish_reason"] = answer.finish_reason();
  if (!answer.error.empty()) line["error"] = answer.error;
  return json_line(line);
}

std::string on_one_line(std::string_view text) {
  return replace_all(replace_all(text, "\n", "\\n"), "\r", "\\r");
}

void note_missing_text(std::span<const Completion> answers, Console& console) {
  const auto is_textless = [](const Completion& answer) { return answer.text.empty(); };
  const auto has_tokens = [](const Completion& answer) { return !answer.token_ids.empty(); };
  if (std::ranges::all_of(answers, is_textless) && std::ranges::any_of(answers, has_tokens)) {
    console.notice("The answers have no text; --json shows their tokens.");
  }
}

Completion answer_prompt(Engine& engine, const Prompt& prompt, const SamplingOptions& sampling,
                         bool json, Console& console) {
  GenerateCallbacks callbacks;
  callbacks.on_text = [&](std::size_t /*prompt*/, std::string_view text) {
    if (!json) console.print_text(text);
    return true;
  };
  Completion answer = std::move(engine.generate({&prompt, 1}, sampling, callbacks).front());
  console.print_text(json ? as_json(answer, sampling.logprobs) : "\n");
  if (!json) note_missing_text({&answer, 1}, console);
  return answer;
}

/// Prints one line for each row, whatever becomes of it.
void answer_rows(Engine& engine, const DataOptions& data, const SamplingOptions& sampling,
                 bool json, Console& console) {
  const std::vector<Prompt> prompts = engine.read_prompts(data);
  std::int64_t failed = 0;
  bool has_line_breaks = false;
  GenerateCallbacks callbacks;
  callbacks.on_completion = [&](std::size_t index, const Completion& answer) {
    if (!answer.error.empty() && !prompts[index].is_blank) ++failed;
    has_line_breaks = has_line_breaks || answer.text.find_first_of("\r\n") != std::string::npos;
    console.print_text(json ? as_json(answer, sampling.logprobs) : on_one_line(answer.text) + "\n");
  };
  const std::vector<Completion> answers = engine.generate(prompts, sampling, callbacks);
  if (!json) note_missing_text(answers, console);
  if (!json && has_line_breaks) {
    console.notice("Line breaks in answers are written as \\n; --json gives the exact text.");
  }
  report_unfinished_rows(prompts, answers, console);
  if (failed > 0 && !data.skip_bad_rows) {
    fail_input(
        "{} of {} rows could not be answered, and their lines {}; --skip-bad-rows accepts that",
        failed, answers.size(), json ? "have `error`" : "are empty");
  }
}

}  // namespace

void run_generate(Flags& flags, Console& console) {
  config::GenerateCommand given;
  flags.parse(given);
  std::optional<std::string>& text = given.prompt;
  if (text.has_value() == flags.given("input")) {
    fail_input("give either a PROMPT or --input DATA{}", text ? ", not both" : "");
  }
  for (const config::Option& entry : flags.options()) {
    if (!text || entry.section != "Rows" || entry.name == "raw") continue;
    flags.refuse_if_given(entry.name, "without @input");
  }
  if (!given.json) flags.refuse_if_given("logprobs", "without @json");
  config::warn_of_unused(flags, given.sampling, console);
  if (text == "-") text = piped_text();

  Engine engine = open_engine(given, console);
  if (!text) return answer_rows(engine, given.data, given.sampling, given.json, console);
  const Completion answer = answer_prompt(engine, typed_prompt(engine, *text, given.data.raw),
                                          given.sampling, given.json, console);
  if (!answer.reached_end && !flags.given("max-tokens")) {
    console.notice("The answer ended at a length limit; see --max-tokens.");
  }
}

}  // namespace graft::cli
