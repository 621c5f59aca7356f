#include "export/exported_text.h"

#include "base/error.h"
#include "base/json.h"
#include "text/chat_format.h"
#include "text/tokenizer_files.h"

namespace graft {

TemplateSet chosen_templates(const ChatOptions& options, const Path& adapter) {
  if (options.template_file.empty())
    return adapter.empty() ? TemplateSet() : load_templates(adapter);
  const std::string source = read_given_template(options.template_file);
  // Parsing it here gives its faults the file's name.
  const ChatTemplate parsed(source, options.template_file.string());
  return {{"default", source}};
}

ExportedText::ExportedText(const Path& model, const TemplateSet& chosen, const ChatOptions& options,
                           Reporter& reporter)
    : assets_(load_text_assets(model)) {
  const bool is_own = chosen.empty() || chosen == assets_.templates;
  if (!is_own) assets_.templates = chosen;
  const bool has_options = options.system || !options.template_kwargs.empty();
  const auto source = templates().find("default");
  if (source == templates().end()) {
    if (has_options) {
      fail_input(
          "--system and --chat-template-kwargs need a chat template, and the model has none; add "
          "--chat-template");
    }
    return;
  }
  try {
    // It also checks the options, as every other command does.
    const ChatFormat format(
        assets_, {.template_kwargs = options.template_kwargs, .system = options.system}, reporter);
    Json variables = assets_.named_tokens;
    variables.update(Json{{"tools", nullptr}, {"documents", nullptr}});
    if (!options.template_kwargs.empty()) {
      const Json given = parse_json(options.template_kwargs, "--chat-template-kwargs");
      if (given.is_object()) variables.update(given);
    }
    variables_ = dump_json(variables);
    dialect_.emplace(source->second, "the chat template", assets_, variables);
    assets_.end_tokens.assign(format.stop_tokens().begin(), format.stop_tokens().end());
  } catch (const InputError& error) {
    if (!is_own || has_options) throw;
    reporter.warning(fmt::format("the chat template is exported unchecked: {}", error.what()));
  }
}

std::optional<TokenId> ExportedText::end_of_turn() const {
  return dialect_ ? dialect_->end_of_turn() : assets_.eos;
}

std::optional<std::string> ExportedText::render(std::span<const Turn> turns,
                                                const Json& more) const {
  Json variables = parse_json(variables_, "the template's variables");
  variables.update(more);
  Json& messages = variables["messages"] = Json::array();
  for (const auto& [role, content] : turns) {
    messages.push_back({{"role", role}, {"content", content}});
  }
  try {
    return dialect_->render(variables, true);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace graft
