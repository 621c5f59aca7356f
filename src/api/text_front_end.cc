#include "api/text_front_end.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/json.h"
#include "data/sources.h"
#include "platform/error.h"

namespace graft {

std::int64_t max_length_of(const DataOptions& data, Index max_positions) {
  constexpr std::int64_t kDefaultMaxLength = 8192;
  return data.max_length.value_or(std::min<std::int64_t>(kDefaultMaxLength, max_positions));
}

TextFrontEnd::TextFrontEnd(Usage usage, const ModelSpec& spec, Reporter& reporter,
                           std::optional<std::int64_t> unix_time)
    : usage_(std::move(usage)),
      vocabulary_(spec.vocabulary),
      max_positions_(spec.max_positions),
      learned_positions_(spec.learned_positions),
      unix_time_(unix_time),
      reporter_(reporter) {
  usage_.record.columns = usage_.saved_columns();
}

bool TextFrontEnd::has_tokenizer() const { return graft::has_tokenizer(usage_.tokenizer); }

const ChatFormat& TextFrontEnd::chat() {
  if (chat_) return *chat_;
  chat_ = usage_.chat_format(usage_.load_assets(), reporter_, unix_time_);
  if (const std::string applied = usage_.describe_saved_prompt(); !applied.empty()) {
    reporter_.notice(fmt::format("Using the {} that the model was trained with", applied));
  }
  return *chat_;
}

void TextFrontEnd::note_unused_prompt_template() {
  const std::string& text = usage_.record.columns.prompt_template;
  if (text.empty() || !usage_.record.prompt.frame.is_empty() || std::exchange(noted_, true)) return;
  reporter_.notice(fmt::format(
      "A message is sent as it is written; the model was trained on prompts of the form {:.300}",
      dump_json(text)));
}

void TextFrontEnd::check_rows_are_whole(const Dataset& rows, const DataOptions& data) const {
  const std::int64_t too_long = rows.counts().cut + rows.counts().too_long;
  if (too_long == 0 || data.max_length) return;
  const std::int64_t limit = max_length_of(data, max_positions_);
  fail_input(
      "{}: {} of {} rows are longer than {} tokens, so part of the data would be left out; {}pass "
      "@max-length={} to use only what fits",
      data_name(data_names(data)), too_long, rows.counts().all, limit,
      limit < max_positions_
          ? format_message("raise @max-length, up to the model's {}, or ", max_positions_)
          : "",
      limit);
}

SavedUsage TextFrontEnd::usage_after(const PromptHabits& habits, const DataOptions& data) {
  UsageRecord record = usage_.record;
  record.prompt = usage_.saved_prompt();
  TemplateSet templates = usage_.templates;
  // The options for conversations have had no effect on other rows.
  if (habits.conversations > 0) {
    record = usage_.record_with_options();
    if (!chat().is_raw()) templates = chat().templates();
  }
  if (habits.conversations > 0 || (is_loaded() && data.raw)) {
    record.stop_tokens.assign(chat().stop_tokens().begin(), chat().stop_tokens().end());
  }
  record.base.reset();
  record.columns = record.columns.under(data);
  habits.apply_to(record.prompt);
  if (!habits.shared.is_empty()) {
    usage_.record.prompt = record.prompt;
    usage_.options.saved_prompt = true;
    Reporter silent;
    chat_ = usage_.chat_format(chat().assets(), silent, unix_time_);
  }
  const bool has_text = is_loaded() || can_save_text_assets(usage_.tokenizer, reporter_);
  const bool needs_format = has_text && !record.prompt.is_empty();
  return SavedUsage::of(std::move(record), has_text ? usage_.tokenizer : Path(),
                        std::move(templates), needs_format ? &chat() : nullptr,
                        TemplateReader::Transformers);
}

Dataset TextFrontEnd::load(const DataOptions& data, int threads, bool keep_questions) {
  DataSettings chosen = settings(data, threads);
  chosen.keep_questions = keep_questions;
  Dataset dataset = Dataset::load(
      chosen, [this]() -> const ChatFormat& { return chat(); }, reporter_);
  if (!dataset.uses_template()) warn_if_chat_options(data.raw ? option("raw") : "this kind of row");
  return dataset;
}

std::vector<Question> TextFrontEnd::questions(const DataOptions& data, int threads,
                                              PromptHabits& habits) {
  std::vector<Question> questions = read_questions(
      settings(data, threads), [this]() -> const ChatFormat& { return chat(); }, reporter_, habits);
  if (std::ranges::all_of(questions, &Question::raw)) {
    warn_if_chat_options(data.raw ? option("raw") : "this kind of row");
  }
  return questions;
}

void TextFrontEnd::warn_if_chat_options(std::string_view what) const {
  const auto warn = [&](std::string_view flag) {
    reporter_.warning(fmt::format("{} has no effect, since {} uses no chat template", flag, what));
  };
  if (!usage_.options.template_file.empty()) warn(option("chat-template"));
  if (!usage_.options.template_kwargs.empty()) warn(option("chat-template-kwargs"));
  if (usage_.options.system) warn(option("system"));
  if (!usage_.options.allow_dropped.empty()) warn(option("allow-dropped"));
}

DataSettings TextFrontEnd::settings(const DataOptions& data, int threads) const {
  const std::int64_t max_length = max_length_of(data, max_positions_);
  if (max_length > max_positions_) {
    const std::string excess = format_message(
        "@max-length={} is more than the model's {} positions", max_length, max_positions_);
    if (learned_positions_) fail_input("{}; lower it", excess);
    reporter_.warning(excess + ", beyond which it was not made to work");
  }
  return {.options = data,
          .max_length = max_length,
          .vocabulary = vocabulary_,
          .threads = threads,
          .saved_columns = usage_.record.columns};
}

}  // namespace graft
