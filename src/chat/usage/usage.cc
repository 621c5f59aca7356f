#include "chat/usage/usage.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/paths.h"
#include "chat/usage/portable_templates.h"
#include "tokenizer/token_settings.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

// Where there is no record, the defaults stay in the template, and apply from there.
TemplateSet bare_templates(TemplateSet saved, const std::optional<UsageRecord>& record) {
  if (!record) return saved;
  if (record->chat_templates) return *record->chat_templates;
  for (auto& [name, source] : saved) source = without_defaults(source);
  return saved;
}

using NamedTokens = std::map<std::string, std::string>;

// A trainer may well have chosen a pad token, which no prompt holds.
bool same_ends(NamedTokens own, NamedTokens usual) {
  return own["bos_token"] == usual["bos_token"] && own["eos_token"] == usual["eos_token"];
}

// Most adapters hold a copy of the model's, which need not be loaded twice.
bool has_own_tokenizer(const Path& adapter, const Path& model) {
  if (!is_folder(adapter) || !has_tokenizer(adapter)) return false;
  const char* name = is_file(adapter / kTokenizerFile) ? kTokenizerFile : kPiecesFile;
  return !is_file(model / name) ||
         read_file(adapter / name, kMaxJsonFileBytes) !=
             read_file(model / name, kMaxJsonFileBytes) ||
         !same_ends(TokenSettings(adapter).named_tokens(), TokenSettings(model).named_tokens());
}

void add_end_tokens(std::span<const TokenId> tokens, TextAssets& assets) {
  for (const TokenId token : tokens) {
    if (token < assets.tokenizer.size() && std::ranges::count(assets.end_tokens, token) == 0) {
      assets.end_tokens.push_back(token);
    }
  }
}

}  // namespace

Usage Usage::load(const Path& model, const Path& adapter, const ChatOptions& options) {
  const std::optional<UsageRecord> record = UsageRecord::read(model);
  const Usage usage = {model, options, record.value_or(UsageRecord()), model,
                       bare_templates(load_templates(model), record)};
  return adapter.empty() ? usage : usage.with_adapter(adapter);
}

Usage Usage::with_adapter(std::optional<UsageRecord> own, TemplateSet own_templates) const {
  Usage usage = *this;
  own_templates = bare_templates(std::move(own_templates), own);
  usage.has_adapter_templates = !own_templates.empty();
  if (usage.has_adapter_templates) usage.templates = std::move(own_templates);
  if (own) usage.record = std::move(*own);
  return usage;
}

Usage Usage::with_adapter(const Path& adapter) const {
  Usage usage = with_adapter(UsageRecord::read(adapter), load_templates(adapter));
  if (has_own_tokenizer(adapter, model)) usage.tokenizer = adapter;
  return usage;
}

SavedPrompt Usage::saved_prompt() const {
  SavedPrompt prompt = options.saved_prompt ? record.prompt : SavedPrompt();
  if (!options.template_file.empty() && prompt.raw == RawPrompts::All) {
    prompt.raw = RawPrompts::None;
  }
  return prompt;
}

Columns Usage::saved_columns() const {
  Columns columns = record.columns;
  if (!options.saved_prompt) columns.prompt_template.clear();
  return columns;
}

std::string Usage::describe_saved_prompt() const {
  const SavedPrompt prompt = saved_prompt();
  std::string parts;
  const auto add = [&](std::string_view part) {
    parts.append(parts.empty() ? "" : " and ") += part;
  };
  if (prompt.system && !options.system) add("system prompt");
  if (!prompt.variables.empty()) add("template variables");
  if (!prompt.frame.is_empty()) add("prompt template");
  if (prompt.raw != RawPrompts::None) add("raw mode");
  return parts;
}

UsageRecord Usage::record_with_options() const {
  UsageRecord made = record;
  made.prompt = saved_prompt();
  made.columns = saved_columns();
  if (options.system) {
    made.prompt.system = options.system;
    made.prompt.as_developer = false;
  }
  made.prompt.variables = merge_variables(made.prompt.variables, options.template_kwargs);
  for (const std::string& part : options.allow_dropped) {
    if (std::ranges::count(made.allow_dropped, part) == 0) made.allow_dropped.push_back(part);
  }
  return made;
}

TextAssets Usage::load_assets(const TextAssets* of_model) const {
  std::optional<TextAssets> usual;
  if (of_model == nullptr && (tokenizer == model || has_tokenizer(model))) {
    of_model = &usual.emplace(load_text_assets(model));
  }
  if (tokenizer == model) return *of_model;
  TextAssets own = load_text_assets(tokenizer);
  if (of_model == nullptr) return own;
  // An adapter has no config, in which the model names these.
  for (const auto& [name, text] : of_model->named_tokens) {
    if (own.tokenizer.find(text)) own.named_tokens.emplace(name, text);
  }
  for (const TokenId id : of_model->end_tokens) {
    const std::optional<TokenId> same = own.tokenizer.find(of_model->tokenizer.token(id));
    if (same) add_end_tokens({&*same, 1}, own);
    if (same && !own.eos && id == of_model->eos) own.eos = same;
  }
  return own;
}

ChatFormat Usage::chat_format(TextAssets assets, Reporter& reporter,
                              std::optional<std::int64_t> unix_time) const {
  assets.templates = templates;
  add_end_tokens(record.stop_tokens, assets);
  ChatSettings settings = {.template_file = options.template_file,
                           .adapter_templates = has_adapter_templates ? templates : TemplateSet(),
                           .template_kwargs = options.template_kwargs,
                           .system = options.system,
                           .unix_time = unix_time,
                           .allow_dropped = record.allow_dropped,
                           .saved = saved_prompt()};
  settings.allow_dropped.insert(settings.allow_dropped.end(), options.allow_dropped.begin(),
                                options.allow_dropped.end());
  return {std::move(assets), settings, reporter};
}

bool same_vocabulary(const TextAssets& left, const TextAssets& right) {
  // GGUF pads a vocabulary to the size of the embedding.
  const auto spelling = [](const Tokenizer& tokenizer, TokenId id) {
    const std::string_view token = tokenizer.token(id);
    return token.starts_with("[PAD") && token.ends_with(fmt::format("{}]", id)) ? "" : token;
  };
  for (TokenId id = 0; id < std::max(left.tokenizer.size(), right.tokenizer.size()); ++id) {
    if (spelling(left.tokenizer, id) != spelling(right.tokenizer, id)) return false;
  }
  return same_ends(left.named_tokens, right.named_tokens);
}

}  // namespace graft
