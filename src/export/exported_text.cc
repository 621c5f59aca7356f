#include "export/exported_text.h"

#include "base/json.h"
#include "chat/chat_format.h"
#include "platform/error.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {

ExportedText::ExportedText(const Usage& usage, Reporter& reporter)
    : assets_(usage.load_assets()),
      record_(usage.record_with_options()),
      tokenizer_(usage.tokenizer),
      chat_templates_(usage.templates) {
  const ChatOptions& options = usage.options;
  // The model's own files say more than an adapter's copy of them.
  if (tokenizer_ != usage.model && has_tokenizer(usage.model) &&
      same_vocabulary(assets_, load_text_assets(usage.model))) {
    tokenizer_ = usage.model;
  }
  if (!options.template_file.empty()) {
    chat_templates_ = {{"default", read_given_template(options.template_file)}};
  }
  assets_.templates = chat_templates_;
  if (record_.prompt.raw == RawPrompts::All) {
    assets_.templates = {{"default", raw_template(assets_)}};
  }
  const bool is_own = templates() == load_templates(usage.model) && record_.prompt.is_empty();
  changes_templates_ = !is_own;
  const bool has_options = options.system || !options.template_kwargs.empty();
  const auto source = templates().find("default");
  if (source == templates().end()) {
    if (has_options) {
      fail_input(
          "@system and @chat-template-kwargs need a chat template, and the model has none; add "
          "@chat-template");
    }
    return;
  }
  try {
    // It also checks the options, as every other command does.
    const ChatFormat& format = format_.emplace(usage.chat_format(assets_, reporter));
    Json variables = assets_.named_tokens;
    variables.update(Json{{"tools", nullptr}, {"documents", nullptr}});
    if (const std::string& given = record_.prompt.variables; !given.empty()) {
      variables.update(parse_json(given, option("chat-template-kwargs")));
    }
    variables_ = dump_json(variables);
    dialect_.emplace(source->second, "the chat template", assets_, variables);
    assets_.end_tokens.assign(format.stop_tokens().begin(), format.stop_tokens().end());
  } catch (const InputError& error) {
    if (!is_own || has_options) throw;
    reporter.warning(fmt::format("the chat template is exported unchecked: {}", error.what()));
  }
}

SavedUsage ExportedText::saved(TemplateReader reader) const {
  return SavedUsage::of(record_, tokenizer_, chat_templates_, format_ ? &*format_ : nullptr,
                        reader);
}

std::optional<TokenId> ExportedText::end_of_turn() const {
  return dialect_ ? dialect_->end_of_turn() : assets_.eos;
}

std::optional<std::string> ExportedText::render(const Json& given) const {
  Json variables = parse_json(variables_, "the template's variables");
  variables.update(given);
  try {
    return dialect_->render(variables, true);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace graft
