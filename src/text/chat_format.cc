#include "text/chat_format.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/chat_dialect.h"
#include "text/chat_encoder.h"
#include "text/chat_messages.h"
#include "text/tokenizer_files.h"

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

// SOURCE_DATE_EPOCH wins over a pinned time, as it does over the present.
std::string template_time(std::optional<std::int64_t> pinned) {
  if (!pinned || std::getenv("SOURCE_DATE_EPOCH") != nullptr) return ChatTemplate::current_time();
  const std::time_t seconds = *pinned;
  std::tm local{};
  if (::localtime_r(&seconds, &local) == nullptr) fail_input("{} is not a time", *pinned);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%dT%H:%M:%S", &local)};
}

bool is_system(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

}  // namespace

struct ChatFormat::Parts {
  /// Sets `templates`, and gives their name for errors.
  std::string choose_templates(Reporter& reporter);
  void set_common_variables(Reporter& reporter);
  void add_dialect(const std::string& kind, const std::string& name);
  const ChatDialect& dialect_for(bool has_tools) const;

  TextAssets assets;
  ChatSettings settings;
  std::vector<TokenId> begin_tokens;
  std::vector<TokenId> stop_tokens;
  TemplateSet templates;
  Json variables = Json::object();
  std::map<std::string, ChatDialect> dialects;
};

std::string ChatFormat::Parts::choose_templates(Reporter& reporter) {
  if (!settings.template_file.empty()) {
    templates["default"] = read_given_template(settings.template_file);
    return settings.template_file.string();
  }
  templates = settings.adapter_templates;
  if (!templates.empty()) return "the adapter's chat template";
  templates = assets.templates;
  if (!templates.empty()) return "the model's chat template";
  reporter.notice(
      "the model has no chat template, so any conversation is written as `User: ...` and "
      "`Assistant: ...`; --chat-template FILE sets another form");
  templates["default"] = assets.tokenizer.decode(begin_tokens, false).append(kPlainTemplate);
  return "the built-in chat template";
}

void ChatFormat::Parts::set_common_variables(Reporter& reporter) {
  for (const auto& [name, token] : assets.named_tokens) variables[name] = token;
  variables["tools"] = nullptr;
  variables["documents"] = nullptr;
  if (settings.template_kwargs.empty()) return;
  const Json given = parse_json(settings.template_kwargs, "--chat-template-kwargs");
  set_variables(variables, given, "--chat-template-kwargs");
  for (const auto& item : given.items()) {
    const auto reads_it = [&](const auto& named) {
      const bool is_time = item.key() == ChatTemplate::kTimeVariable;
      return named.second.find(is_time ? "strftime_now" : item.key()) != std::string::npos;
    };
    if (std::none_of(templates.begin(), templates.end(), reads_it)) {
      reporter.warning(fmt::format(
          "`{}` in --chat-template-kwargs has no effect: the chat template never reads it",
          item.key()));
    }
  }
}

void ChatFormat::Parts::add_dialect(const std::string& kind, const std::string& name) {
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

const ChatDialect& ChatFormat::Parts::dialect_for(bool has_tools) const {
  auto named = has_tools ? dialects.find("tool_use") : dialects.end();
  if (named == dialects.end()) named = dialects.find("default");
  if (named == dialects.end()) {
    fail_input("none of the chat templates is named `default`; choose one with --chat-template");
  }
  return named->second;
}

/// Walks through one conversation, rendering the messages that it has passed.
class ChatFormat::Conversation {
 public:
  Conversation(const Parts& parts, const Json& given, Caveats& caveats)
      : parts_(parts),
        caveats_(caveats),
        variables_(parts.variables),
        messages_(plain_messages(field(given, "messages"))),
        encoder_(parts.assets.tokenizer, messages_) {
    const char* kwargs = "chat_template_kwargs";
    set_variables(variables_, unwrap_json(field(given, kwargs), kwargs), kwargs);
    variables_["tools"] = plain_tools(field(given, "tools"));
    variables_["messages"] = Json::array();
    const bool has_tools = !variables_["tools"].is_null();
    dialect_ = &parts.dialect_for(has_tools);
    if (dialect_->reads_date() && !variables_.contains(ChatTemplate::kTimeVariable)) {
      variables_[ChatTemplate::kTimeVariable] = template_time(parts.settings.unix_time);
    }
    declined_system_ =
        parts.settings.system && std::any_of(messages_.begin(), messages_.end(), is_system);
    if (parts.settings.system && !declined_system_) {
      messages_.insert(messages_.begin(),
                       Json{{"role", "system"}, {"content", *parts.settings.system}});
    }
    dialect_->adapt(messages_, has_tools, caveats_);
  }

  const Json& messages() const { return messages_; }
  bool declined_system() const { return declined_system_; }

  /// The tokens that ask for the message at `index`. The index may not go back.
  std::vector<TokenId> prompt(std::size_t index) {
    pass(index);
    prompt_text_ = dialect_->render(variables_, true);
    return encoder_.encode(prompt_text_);
  }

  /// The tokens of the message for which `prompt` has just given `prompt_tokens`.
  std::vector<TokenId> answer(const std::vector<TokenId>& prompt_tokens) {
    pass(variables_["messages"].size() + 1);
    const std::string text = dialect_->answer(variables_, prompt_text_, caveats_);
    std::vector<TokenId> tokens = encoder_.encode_answer(prompt_text_, prompt_tokens, text);
    dialect_->end_turn(tokens, variables_["messages"].back().contains("tool_calls"), caveats_);
    return tokens;
  }

  /// Tool calls have no text but what the template makes of them.
  std::string comparable(std::size_t index, std::span<const TokenId> tokens) const {
    const Json& message = messages_[index];
    if (!message.contains("tool_calls")) {
      return std::string(final_answer(message["content"].get_ref<const std::string&>()));
    }
    AnswerStream stream(parts_.assets.tokenizer, dialect_->channels());
    std::string text;
    for (const TokenId token : tokens) text += stream.push(token);
    return std::string(final_answer(text += stream.finish()));
  }

 private:
  static Json field(const Json& conversation, const char* name) {
    return conversation.contains(name) ? conversation[name] : Json();
  }

  void pass(std::size_t count) {
    Json& passed = variables_["messages"];
    while (passed.size() < count) passed.push_back(messages_[passed.size()]);
  }

  const Parts& parts_;
  Caveats& caveats_;
  Json variables_;
  Json messages_;
  ChatEncoder encoder_;
  const ChatDialect* dialect_ = nullptr;
  std::string prompt_text_;
  bool declined_system_ = false;
};

ChatFormat::ChatFormat(TextAssets assets, const ChatSettings& settings, Reporter& reporter) {
  auto parts = std::make_shared<Parts>(Parts{.assets = std::move(assets), .settings = settings});
  parts->begin_tokens = begin_tokens_of(parts->assets.tokenizer);
  parts->stop_tokens = parts->assets.end_tokens;
  const std::string name = parts->choose_templates(reporter);
  parts->set_common_variables(reporter);
  parts->add_dialect("default", name);
  parts->add_dialect("tool_use", name + " `tool_use`");
  parts_ = std::move(parts);
  if (!settings.system) return;
  const Json greeting = {{"messages", Json::array({{{"role", "user"}, {"content", "Hello"}}})}};
  try {
    for (const std::string_view caveat : encode_question(greeting).caveats) {
      reporter.warning(fmt::format("--system has no effect: {}", caveat));
    }
  } catch (const InputError& error) {
    fail_input("--system cannot be used: {}", error.what());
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

std::vector<TokenId> ChatFormat::encode_prompt(const Json& conversation) const {
  Caveats ignored;
  Conversation walk(*parts_, conversation, ignored);
  return walk.prompt(walk.messages().size());
}

std::vector<TokenId> ChatFormat::encode_raw_prompt(std::string_view text) const {
  const std::vector<TokenId>& begin = parts_->begin_tokens;
  std::vector<TokenId> tokens = parts_->assets.tokenizer.encode(text);
  if (!begins_with(tokens, begin)) tokens.insert(tokens.begin(), begin.begin(), begin.end());
  return tokens;
}

EncodedConversation ChatFormat::encode_turns(const Json& conversation,
                                             std::int64_t max_length) const {
  EncodedConversation result;
  Conversation walk(*parts_, conversation, result.caveats);
  result.declined_system = walk.declined_system();
  for (std::size_t index = 0; index < walk.messages().size(); ++index) {
    const Json& message = walk.messages()[index];
    if (message["role"] != "assistant" || message.value("weight", Json(1)) == 0) continue;
    if (index == 0) {
      result.caveats.emplace_back("the assistant speaks first, and that turn is not trained");
      continue;
    }
    std::vector<TokenId> prompt = walk.prompt(index);
    const std::vector<TokenId> answer = walk.answer(prompt);
    if (std::cmp_greater(prompt.size() + answer.size(), max_length)) {
      result.lost_targets += std::ssize(answer);
      continue;
    }
    if (result.sequences.empty() || !begins_with(prompt, result.sequences.back().tokens)) {
      result.sequences.emplace_back();
    }
    LabelledSequence& sequence = result.sequences.back();
    sequence.tokens = prompt;
    sequence.labels.resize(prompt.size(), kNoLabel);
    sequence.tokens.insert(sequence.tokens.end(), answer.begin(), answer.end());
    sequence.labels.insert(sequence.labels.end(), answer.begin(), answer.end());
    result.prompt = std::move(prompt);
    result.answer = walk.comparable(index, answer);
  }
  if (result.sequences.empty() && result.lost_targets == 0) {
    fail_input("the conversation has no assistant turn to train on");
  }
  return result;
}

EncodedConversation ChatFormat::encode_question(const Json& conversation) const {
  EncodedConversation result;
  Conversation walk(*parts_, conversation, result.caveats);
  result.declined_system = walk.declined_system();
  const Json& last = walk.messages().back();
  const bool answered = last["role"] == "assistant";
  const std::size_t asked = walk.messages().size() - (answered ? 1 : 0);
  if (asked == 0) fail_input("the conversation has no message before the assistant's");
  result.prompt = walk.prompt(asked);
  if (answered) {
    result.answer = walk.comparable(
        asked, last.contains("tool_calls") ? walk.answer(result.prompt) : std::vector<TokenId>());
  }
  return result;
}

std::string_view final_answer(std::string_view text) { return split_reasoning(text).answer; }

}  // namespace graft
