#include "chat/chat_format.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/json.h"
#include "base/strings.h"
#include "chat/chat_messages.h"
#include "chat/conversation/message_reader.h"
#include "chat/trained_turns.h"
#include "platform/error.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

// The generation prompt ends before the space, so that an answer's first word is a usual token.
constexpr std::string_view kPlainTemplate = R"({%- if tools -%}
  {{- 'Tools: ' + (tools | tojson) + '\n\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- (message.role | capitalize) + ':' -}}
  {%- if message.content is not string -%}
    {{- ' ' + (message.content | tojson) -}}
  {%- elif message.content -%}
    {{- ' ' + message.content -}}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set call = call.function or call -%}
    {{- '\nCall: ' + ({'name': call.name, 'arguments': call.arguments} | tojson) -}}
  {%- endfor -%}
  {{- eos_token + '\n' if message.role == 'assistant' else '\n\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- 'Assistant:' -}}
{%- endif -%}
)";

constexpr std::string_view kRawTemplate = R"({%- for message in messages -%}
  {%- if message['content'] is string -%}
    {{- message['content'] -}}
  {%- else -%}
    {{- (message['content'] or []) | map(attribute='text') | join -}}
  {%- endif -%}
  {%- if message['role'] == 'assistant' -%}
    {{- eos_token -}}
  {%- elif message['role'] != 'user' -%}
    {{- '\n\n' -}}
  {%- endif -%}
{%- endfor -%}
)";

// What the tokenizer's post-processor puts before a text.
std::vector<TokenId> begin_tokens_of(const Tokenizer& tokenizer) {
  const std::vector<TokenId> bare = tokenizer.encode("a");
  std::vector<TokenId> tokens = tokenizer.encode("a", {.add_special_tokens = true});
  tokens.erase(std::search(tokens.begin(), tokens.end(), bare.begin(), bare.end()), tokens.end());
  return tokens;
}

void set_variables(Json& variables, const Json& given, std::string_view source) {
  if (given.is_null()) return;
  if (!given.is_object()) fail_input("{} must be a JSON object, not {}", source, given.type_name());
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (!given.contains(name)) continue;
    fail_input("{} cannot set `{}`, which comes from the conversation", source, name);
  }
  // Each insertion searches the object, so the few that are there join the given ones.
  Json merged = given;
  for (const auto& [name, value] : variables.get_ref<const Json::object_t&>()) {
    if (!given.contains(name)) merged[name] = value;
  }
  variables = std::move(merged);
}

bool is_system(const ChatMessage& message) {
  return message.speaker == Speaker::System || message.speaker == Speaker::Developer;
}

PartKinds read_part_kinds(const std::vector<std::string>& names) {
  PartKinds kinds;
  for (const std::string& name : names) {
    std::size_t kind = 0;
    while (kind < kPartKinds && flag_name(static_cast<PartKind>(kind)) != name) ++kind;
    if (kind == kPartKinds) {
      fail_input(
          "@allow-dropped takes system, tools, text, reasoning, calls or results, not `{:.40}`",
          name);
    }
    kinds.set(kind);
  }
  return kinds;
}

}  // namespace

struct ChatFormat::Parts {
  /// Sets `templates`, and gives their name for errors.
  std::string choose_templates(Reporter& reporter) {
    if (!settings.template_file.empty()) {
      templates["default"] = read_given_template(settings.template_file);
      return settings.template_file.string();
    }
    if (settings.saved.raw == RawPrompts::All) {
      templates["default"] = raw_template(assets);
      return spell_options("the template of a model that was trained with @raw");
    }
    templates = settings.adapter_templates;
    if (!templates.empty()) return "the adapter's chat template";
    templates = assets.templates;
    if (!templates.empty()) return "the model's chat template";
    reporter.notice(spell_options(
        "the model has no chat template, so any conversation is written as `User: ...` and "
        "`Assistant: ...`; @chat-template=FILE sets another form"));
    templates["default"] = assets.tokenizer.decode(begin_tokens, false).append(kPlainTemplate);
    return "the built-in chat template";
  }

  void set_common_variables(Reporter& reporter) {
    for (const auto& [name, token] : assets.named_tokens) variables[name] = token;
    variables["tools"] = nullptr;
    variables["messages"] = Json::array();
    variables["add_generation_prompt"] = false;
    variables["documents"] = nullptr;
    if (const std::string& saved = settings.saved.variables; !saved.empty()) {
      const char* source = "the saved template variables";
      set_variables(variables, parse_json(saved, source), source);
    }
    if (settings.template_kwargs.empty()) return;
    const Json given = parse_json(settings.template_kwargs, option("chat-template-kwargs"));
    set_variables(variables, given, option("chat-template-kwargs"));
    for (const auto& item : given.items()) {
      const auto reads_it = [&](const auto& named) {
        const bool is_time = item.key() == ChatTemplate::kTimeVariable;
        return named.second.find(is_time ? "strftime_now" : item.key()) != std::string::npos;
      };
      if (std::none_of(templates.begin(), templates.end(), reads_it)) {
        reporter.warning(format_message(
            "`{}` in @chat-template-kwargs has no effect: the chat template never reads it",
            item.key()));
      }
    }
  }

  void add_dialect(const std::string& kind, const std::string& name) {
    const auto source = templates.find(kind);
    if (source == templates.end()) return;
    Json trial_variables = variables;
    if (kind == "tool_use") trial_variables["tools"] = Json::array();
    const ChatDialect dialect(source->second, name, assets, trial_variables);
    const std::optional<TokenId> end = dialect.end_of_turn();
    if (end && std::count(stop_tokens.begin(), stop_tokens.end(), *end) == 0) {
      stop_tokens.push_back(*end);
    }
    dialects.emplace(kind, dialect);
  }

  const ChatDialect& dialect_for(bool has_tools) const {
    auto named = has_tools ? dialects.find("tool_use") : dialects.end();
    if (named == dialects.end()) named = dialects.find("default");
    if (named == dialects.end()) {
      fail_input("none of the chat templates is named `default`; choose one with @chat-template");
    }
    return named->second;
  }

  std::string_view without_end(std::string_view text) const {
    for (bool found = true; std::exchange(found, false);) {
      const std::string_view rest = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
      for (const TokenId stop : stop_tokens) {
        const std::string_view spelling = assets.tokenizer.token(stop);
        if (spelling.empty() || !rest.ends_with(spelling)) continue;
        text = rest.substr(0, rest.size() - spelling.size());
        found = true;
      }
    }
    return text;
  }

  /// Makes `conversation` ready for its template.
  WalkSetting prepare(Conversation& conversation, EncodedConversation& result) const {
    std::vector<ChatMessage>& messages = conversation.messages;
    const bool has_system = std::ranges::any_of(messages, is_system);
    result.declined_system = settings.system && has_system;
    if (system && !has_system) messages.insert(messages.begin(), *system);
    for (ChatMessage& message : messages) {
      // The template ends the turn itself.
      std::string& text = message.content.text;
      if (message.speaker == Speaker::Assistant) text.resize(without_end(text).size());
    }
    const ChatDialect& dialect = dialect_for(!conversation.tools.is_null());
    dialect.style().prepare(conversation);
    Json own = variables;
    const char* kwargs = "chat_template_kwargs";
    set_variables(own, unwrap_json(std::move(conversation.variables), kwargs), kwargs);
    if (dialect.reads_date() && !own.contains(ChatTemplate::kTimeVariable)) {
      own[ChatTemplate::kTimeVariable] = ChatTemplate::current_time(settings.unix_time);
    }
    return {dialect, assets.tokenizer, stop_tokens, may_drop, std::move(own)};
  }

  TextAssets assets;
  ChatSettings settings;
  std::vector<TokenId> begin_tokens;
  std::vector<TokenId> stop_tokens;
  PartKinds may_drop;
  /// For conversations that have none.
  std::optional<ChatMessage> system;
  TemplateSet templates;
  Json variables = Json::object();
  std::map<std::string, ChatDialect> dialects;
};

ChatFormat::ChatFormat(TextAssets assets, const ChatSettings& settings, Reporter& reporter) {
  auto parts = std::make_shared<Parts>(Parts{.assets = std::move(assets), .settings = settings});
  parts->begin_tokens = begin_tokens_of(parts->assets.tokenizer);
  parts->stop_tokens = parts->assets.end_tokens;
  parts->may_drop = read_part_kinds(settings.allow_dropped);
  parts->system = settings.system ? said_by(Speaker::System, *settings.system)
                                  : settings.saved.system_message();
  const std::string name = parts->choose_templates(reporter);
  parts->set_common_variables(reporter);
  parts->add_dialect("default", name);
  parts->add_dialect("tool_use", name + " `tool_use`");
  parts_ = std::move(parts);
  if (!settings.system) return;
  try {
    for (const std::string_view caveat :
         encode_question({{said_by(Speaker::User, "Hello")}}).caveats) {
      reporter.warning(format_message("@system has no effect: {}", caveat));
    }
  } catch (const InputError& error) {
    fail_input("@system cannot be used: {}", error.what());
  }
}

const TextAssets& ChatFormat::assets() const { return parts_->assets; }

const TemplateSet& ChatFormat::templates() const { return parts_->templates; }

std::span<const TokenId> ChatFormat::stop_tokens() const { return parts_->stop_tokens; }

std::optional<ChannelTokens> ChatFormat::channels() const {
  const auto usual = parts_->dialects.find("default");
  return usual == parts_->dialects.end() ? std::nullopt : usual->second.channels();
}

const AnswerHabits& ChatFormat::habits(bool has_tools) const {
  return parts_->dialect_for(has_tools).habits();
}

std::vector<TokenId> ChatFormat::encode_prompt(const Json& request) const {
  Conversation conversation = read_request_conversation(request);
  add_frame(conversation);
  if (takes_raw(conversation, false) && conversation.messages.size() == 1) {
    return encode_raw_prompt(conversation.messages.front().content.text);
  }
  EncodedConversation unheard;
  WalkSetting setting = parts_->prepare(conversation, unheard);
  // Whether tools can be used is a matter of the request's `tool_choice`.
  setting.may_drop.set(static_cast<std::size_t>(PartKind::Tools));
  TurnWalk walk(std::move(setting), std::move(conversation), RowUse::Request, unheard.caveats);
  return walk.prompt(walk.messages().size());
}

std::vector<TokenId> ChatFormat::encode_raw_prompt(std::string_view text) const {
  const std::vector<TokenId>& begin = parts_->begin_tokens;
  std::vector<TokenId> tokens = parts_->assets.tokenizer.encode(text);
  if (!begins_with(tokens, begin)) tokens.insert(tokens.begin(), begin.begin(), begin.end());
  return tokens;
}

EncodedConversation ChatFormat::encode_turns(Conversation conversation,
                                             std::int64_t max_length) const {
  EncodedConversation result;
  WalkSetting setting = parts_->prepare(conversation, result);
  TurnWalk walk(std::move(setting), std::move(conversation), RowUse::Training, result.caveats);
  encode_trained_turns(walk, max_length, result);
  return result;
}

EncodedConversation ChatFormat::encode_question(Conversation conversation) const {
  EncodedConversation result;
  WalkSetting setting = parts_->prepare(conversation, result);
  TurnWalk walk(std::move(setting), std::move(conversation), RowUse::Generation, result.caveats);
  const bool answered = walk.messages().back().speaker == Speaker::Assistant;
  const std::size_t asked = walk.messages().size() - (answered ? 1 : 0);
  if (asked == 0) fail_input("the conversation has no message before the assistant's");
  result.prompt = walk.prompt(asked);
  return result;
}

const PromptFrame& ChatFormat::add_frame(Conversation& conversation) const {
  const PromptFrame& frame = parts_->settings.saved.frame;
  frame.put_around(conversation.messages);
  return frame;
}

bool ChatFormat::takes_raw(const Conversation& conversation, bool is_pair) const {
  const RawPrompts raw = parts_->settings.saved.raw;
  const std::vector<ChatMessage>& said = conversation.messages;
  if (raw == RawPrompts::None || said.empty() || said.size() > 2 || !conversation.tools.is_null() ||
      said.front().speaker != Speaker::User) {
    return false;
  }
  const ChatMessage& last = said.back();
  const bool is_plain = last.speaker == Speaker::Assistant && last.trained && last.calls.empty() &&
                        last.reasoning.text.empty() && last.content.untrained.empty();
  if (said.size() == 2 && !is_plain) return false;
  if (raw == RawPrompts::All) return !parts_->system;
  return is_pair && (raw == RawPrompts::Pairs || looks_templated(said.front().content.text));
}

bool ChatFormat::is_raw() const { return parts_->settings.saved.raw == RawPrompts::All; }

Json ChatFormat::written(const ChatMessage& message) const {
  return parts_->dialect_for(false).style().write(message);
}

// Either it ends as this template's prompts do, or special tokens frame it as any template's would.
bool ChatFormat::looks_templated(std::string_view prompt) const {
  constexpr std::size_t kShortestEnding = 6;
  constexpr std::size_t kLongestHeader = 32;
  prompt = trim_space(prompt);
  for (const auto& [kind, dialect] : parts_->dialects) {
    const std::string& ending = dialect.prompt_ending();
    if (ending.size() >= kShortestEnding && prompt.ends_with(ending)) return true;
  }
  if (!prompt.starts_with('<') && !prompt.starts_with('[')) return false;
  const std::vector<TextRange> specials = parts_->assets.tokenizer.find_special(prompt);
  return specials.size() > 2 && specials.front().begin == 0 &&
         prompt.size() - specials.back().end <= kLongestHeader;
}

std::string_view ChatFormat::without_end(std::string_view text) const {
  return parts_->without_end(text);
}

bool ChatFormat::reads(std::string_view field) const {
  return std::ranges::any_of(parts_->templates,
                             [&](const auto& named) { return contains(named.second, field); });
}

std::optional<ChatMessage> SavedPrompt::system_message() const {
  if (!system) return std::nullopt;
  return said_by(as_developer ? Speaker::Developer : Speaker::System, *system);
}

std::string raw_template(const TextAssets& assets) {
  return assets.tokenizer.decode(begin_tokens_of(assets.tokenizer), false).append(kRawTemplate);
}

std::string_view final_answer(std::string_view text) { return split_reasoning(text).answer; }

}  // namespace graft
