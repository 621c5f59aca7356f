#include "chat/usage/portable_templates.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/json.h"
#include "base/strings.h"
#include "chat/message_style.h"
#include "platform/error.h"

namespace graft {
namespace {

// No literal holds a line break, so no user's text can pass for either mark.
constexpr std::string_view kDefaultsBegin =
    "{#- The defaults that this model was trained with. Graft takes them from graft.json. -#}\n";
constexpr std::string_view kDefaultsEnd = "{#- End of the defaults. #}\n";

constexpr std::string_view kSystemDefault = R"({%- set graft_defaults = namespace(system=true) -%}
{%- for graft_message in messages -%}
  {%- if graft_message['role'] == 'system' or graft_message['role'] == 'developer' -%}
    {%- set graft_defaults.system = false -%}
  {%- endif -%}
{%- endfor -%}
{%- if graft_defaults.system -%}
  {%- set messages = [MESSAGE] + messages -%}
{%- endif -%}
)";

constexpr std::string_view kFrameDefault = R"({{%- set graft_framed = namespace(messages=[]) -%}}
{{%- for graft_message in messages -%}}
  {{%- set graft_content = graft_message['content'] if graft_message['role'] == 'user' else [] -%}}
  {{%- set graft_text = graft_content if graft_content is string else graft_content[0]['text'] if graft_content and graft_content | length == 1 else none -%}}
  {{%- if graft_text is string and not ({surrounds}) -%}}
    {{%- set graft_text = {prefix} + graft_text + {suffix} -%}}
    {{%- set graft_content = graft_text if graft_content is string else [{{'type': 'text', 'text': graft_text}}] -%}}
    {{%- set graft_framed.messages = graft_framed.messages + [{{'role': 'user', 'content': graft_content}}] -%}}
  {{%- else -%}}
    {{%- set graft_framed.messages = graft_framed.messages + [graft_message] -%}}
  {{%- endif -%}}
{{%- endfor -%}}
{{%- set messages = graft_framed.messages -%}}
)";

// Only with the escapes that every implementation of Jinja reads.
std::string text_literal(std::string_view text) {
  std::string literal = "'";
  for (const char letter : text) {
    const std::size_t escape = std::string_view("\\'\n\r\t").find(letter);
    if (escape != std::string_view::npos) literal += '\\';
    literal += escape == std::string_view::npos ? letter : "\\'nrt"[escape];
  }
  return literal + "'";
}

std::string jinja_literal(const Json& value) {
  if (value.is_null()) return "none";
  if (value.is_string()) return text_literal(value.get_ref<const std::string&>());
  if (!value.is_structured()) return dump_json(value);
  std::string items;
  for (const auto& item : value.items()) {
    if (!items.empty()) items += ", ";
    if (value.is_object()) items += text_literal(item.key()) + ": ";
    items += jinja_literal(item.value());
  }
  return value.is_object() ? "{ " + items + " }" : "[" + items + "]";
}

bool is_variable_name(std::string_view name) {
  constexpr std::array kConstants = {"true", "false", "none"};
  const auto is_letter = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  return !name.empty() && std::isdigit(name.front() & 0xFF) == 0 &&
         std::ranges::all_of(name, is_letter) &&
         std::ranges::count(kConstants, lower_case(name)) == 0;
}

// Such a variable looks as if the caller had set it, so a default would never apply.
bool is_always_set(const std::string& name, const ChatFormat& chat, TemplateReader reader) {
  constexpr std::array kSetByLlamaCpp = {"enable_thinking", "date_string", "datetime"};
  return name == "documents" || chat.assets().named_tokens.contains(name) ||
         (reader == TemplateReader::LlamaCpp && std::ranges::count(kSetByLlamaCpp, name) > 0);
}

std::string variable_defaults(std::string_view source, const SavedPrompt& prompt,
                              const ChatFormat& chat, TemplateReader reader) {
  if (prompt.variables.empty()) return "";
  std::string lines;
  const Json variables = parse_json(prompt.variables, option("chat-template-kwargs"));
  for (const auto& item : variables.items()) {
    const std::string& name = item.key();
    if (!is_variable_name(name) || !contains(source, name)) continue;
    const std::string set = "{%- set " + name + " = " + jinja_literal(item.value()) + " -%}";
    lines += is_always_set(name, chat, reader)
                 ? set + "\n"
                 : fmt::format("{{%- if {} is not defined -%}}{}{{%- endif -%}}\n", name, set);
  }
  return lines;
}

std::string frame_default(const PromptFrame& frame) {
  if (frame.is_empty()) return "";
  std::string surrounds;
  for (const auto& [test, text] :
       {std::pair("startswith", frame.opening()), std::pair("endswith", frame.closing())}) {
    if (text.empty()) continue;
    surrounds += fmt::format("{}graft_text.strip().{}({})", surrounds.empty() ? "" : " and ", test,
                             text_literal(text));
  }
  return fmt::format(kFrameDefault, fmt::arg("surrounds", surrounds.empty() ? "false" : surrounds),
                     fmt::arg("prefix", text_literal(frame.prefix)),
                     fmt::arg("suffix", text_literal(frame.suffix)));
}

}  // namespace

TemplateSet portable_templates(TemplateSet templates, const SavedPrompt& prompt,
                               const ChatFormat& chat, TemplateReader reader) {
  if (prompt.raw == RawPrompts::All) templates = {{"default", raw_template(chat.assets())}};
  for (auto& [name, source] : templates) {
    std::string defaults =
        variable_defaults(source, prompt, chat, reader) + frame_default(prompt.frame);
    if (const std::optional<ChatMessage> system = prompt.system_message()) {
      defaults += replace_all(kSystemDefault, "MESSAGE", jinja_literal(chat.written(*system)));
    }
    if (defaults.empty()) continue;
    source = fmt::format("{}{}{}{}", kDefaultsBegin, defaults, kDefaultsEnd, source);
  }
  return templates;
}

std::string without_defaults(std::string_view source) {
  const std::size_t end = source.find(kDefaultsEnd);
  if (!source.starts_with(kDefaultsBegin) || end == std::string_view::npos) {
    return std::string(source);
  }
  return std::string(source.substr(end + kDefaultsEnd.size()));
}

}  // namespace graft
