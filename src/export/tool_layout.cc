#include "export/tool_layout.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/json.h"
#include "base/strings.h"
#include "export/go_text.h"

namespace graft {
namespace {

// Ollama's JSON has no spaces, and escapes three signs of HTML. This prints $json as Python would,
// a byte at a time. Go's templates cannot count, so $skip has a letter for each byte to pass over.
constexpr std::string_view kGoJson = R"({{- define "NAME" }}
  {{- $json := . }}{{ $skip := "" }}{{ $quoted := false }}{{ $line := LINE }}{{ $step := STEP }}
  {{- range $at := len $json }}
    {{- $rest := slice $json $at }}{{ $byte := slice $rest 0 1 }}
    {{- if $skip }}{{ $skip = slice $skip 1 }}
    {{- else if eq $byte "\\" }}
      {{- $code := printf "%.6s" $rest }}{{ $skip = "....." }}
      {{- if eq $code "\\u003c" }}<{{ else if eq $code "\\u003e" }}>{{ else if eq $code "\\u0026" }}&
      {{- else }}{{ slice $rest 0 2 }}{{ $skip = "." }}{{ end }}
    {{- else if eq $byte "\"" }}{{ $byte }}{{ $quoted = not $quoted }}
    {{- else if $quoted }}{{ $byte }}
    {{- else if eq (printf "%.2s" $rest) "{}" "[]" }}{{ slice $rest 0 2 }}{{ $skip = "." }}
    {{- else if eq $byte "{" "[" }}{{ $line = print $line $step }}{{ $byte }}{{ $line }}
    {{- else if eq $byte "}" "]" }}{{ $line = slice $line 0 (len (slice $line (len $step))) }}{{ $line }}{{ $byte }}
    {{- else if eq $byte "," }},{{ or $line SPACE }}
    {{- else if eq $byte ":" }}:{{ SPACE }}
    {{- else }}{{ $byte }}
    {{- end }}
  {{- end }}
{{- end }}
)";

// With its keys in the order of OpenAI's examples and transformers' schemas, which is not Ollama's.
constexpr std::string_view kGoSchemas = R"({{- range $.Tools }}
      {{- template "beside" print $last ">schema" }}{{ $last = "schema" }}
      {{- $of := .Function.Parameters }}
      {{- $json := print `{"type":"function","function":{"name":` (json .Function.Name) }}
      {{- with .Function.Description }}{{ $json = print $json `,"description":` (json .) }}{{ end }}
      {{- $json = print $json `,"parameters":{"type":` (json $of.Type) `,"properties":` $of.Properties.String }}
      {{- with $of.Required }}{{ $json = print $json `,"required":` (json .) }}{{ end }}
      {{- with $of.Defs }}{{ $json = print $json `,"$defs":` (json .) }}{{ end }}
      {{- template "schema" print $json "}}}" }}
    {{- end }})";

constexpr int kProbeTools = 2;

Json probe_tool(int number) {
  const Json properties = {{"city", {{"type", "string"}, {"description", "Where"}}}};
  const Json parameters = {
      {"type", "object"}, {"properties", properties}, {"required", Json::array({"city"})}};
  const Json function = {{"name", fmt::format("tool{}", number)},
                         {"description", "Finds it"},
                         {"parameters", parameters}};
  return {{"type", "function"}, {"function", function}};
}

/// Text that occurs once in a probe, and that no filter changes.
std::string probe_mark(std::size_t place) { return fmt::format("7190{}284613", place); }
std::string probe_name(std::size_t place) { return fmt::format("call{}name", place); }
Json probe_arguments(std::size_t place) { return {{"city", probe_mark(place)}, {"days", 2}}; }

const char* role_of_letter(char letter) {
  if (letter == 's') return "system";
  if (letter == 'u') return "user";
  return letter == 't' ? "tool" : "assistant";
}

Json probe_variables(std::string_view roles) {
  // Mistral's template takes only ids of nine letters.
  constexpr const char* kCallId = "call00001";
  Json messages = Json::array();
  for (std::size_t i = 0; i < roles.size(); ++i) {
    const bool is_call = roles[i] == 'c';
    if (!is_call || messages.back().at("role") != "assistant") {
      messages.push_back(
          {{"role", role_of_letter(roles[i])}, {"content", is_call ? "" : probe_mark(i)}});
    }
    if (roles[i] == 't') messages.back()["tool_call_id"] = kCallId;
    if (!is_call) continue;
    const Json function = {{"name", probe_name(i)}, {"arguments", probe_arguments(i)}};
    messages.back()["tool_calls"].push_back(
        {{"id", kCallId}, {"type", "function"}, {"function", function}});
  }
  Json tools = Json::array();
  for (int number = 0; number < kProbeTools; ++number) tools.push_back(probe_tool(number));
  return {{"messages", messages}, {"tools", tools}};
}

}  // namespace

// No text in a probe has a comma or a colon.
std::string ToolLayout::JsonStyle::text(const Json& value) const {
  if (indent > 0) return dump_json(value, indent);
  const std::string compact = dump_json(value);
  return is_spaced ? replace_all(replace_all(compact, ",", ", "), ":", ": ") : compact;
}

std::optional<ToolLayout> ToolLayout::derive(const ToolPromptRenderer& render) {
  ToolLayout layout;
  if (!layout.learn_forms(render)) return std::nullopt;
  for (const char* roles :
       {"u", "su", "uau", "suau", "uauau", "uct", "uctau", "uctct", "ucctt", "uact"}) {
    if (const std::optional<std::string> text = render(probe_variables(roles))) {
      learn_gaps(*text, layout.arranged(roles), layout.gaps_);
    }
  }
  for (const char* roles : {"u", "su", "suct", "suauctctau"}) {
    const std::optional<std::string> wanted = render(probe_variables(roles));
    if (wanted && *wanted != join_turns(layout.arranged(roles), layout.gaps_)) return std::nullopt;
  }
  return layout.gaps_.contains({"user", "name"}) ? std::optional(layout) : std::nullopt;
}

bool ToolLayout::learn_forms(const ToolPromptRenderer& render) {
  const std::optional<std::string> text = render(probe_variables("uct"));
  if (!text) return false;
  const auto find_style = [&](const Json& value, JsonStyle& style) {
    for (const JsonStyle each : {JsonStyle{}, {.indent = 2}, {.indent = 4}, {.is_spaced = false}}) {
      style = each;
      if (contains(*text, style.text(value))) return true;
    }
    return false;
  };
  if (!find_style(probe_tool(0), schema_style_) ||
      !find_style(probe_arguments(1), argument_style_)) {
    return false;
  }
  Json quoting = probe_variables("uct");
  quoting["messages"].back()["content"] = "7190\"284613";
  quotes_results_ = contains(render(quoting).value_or(""), R"("7190\"284613")");

  const std::string turns = render(probe_variables("suau")).value_or("");
  const std::size_t schema = turns.find(schema_style_.text(probe_tool(0)));
  const std::size_t system = turns.find(probe_mark(0));
  const std::size_t answer = turns.find(probe_mark(2));
  moves_system_ = system > answer;
  if (schema < system) schema_place_ = SchemaPlace::First;
  if (schema > answer) schema_place_ = SchemaPlace::BeforeLastQuestion;
  return true;
}

std::vector<Turn> ToolLayout::arranged(std::string_view roles) const {
  const std::size_t schemas_before = schema_place_ == SchemaPlace::First ? 0
                                     : schema_place_ == SchemaPlace::AfterSystem
                                         ? roles.find_first_not_of('s')
                                         : roles.rfind('u');
  std::vector<Turn> turns;
  for (std::size_t i = 0; i < roles.size(); ++i) {
    for (int number = 0; i == schemas_before && number < kProbeTools; ++number) {
      turns.push_back({"schema", schema_style_.text(probe_tool(number))});
    }
    if (moves_system_ && roles[0] == 's' && roles.substr(i) == "u") {
      turns.push_back({"system", probe_mark(0)});
    }
    if (roles[i] == 'c') {
      turns.push_back({"name", probe_name(i)});
      turns.push_back({"arguments", argument_style_.text(probe_arguments(i))});
    } else if (roles[i] == 't' && quotes_results_) {
      turns.push_back({"tool", dump_json(probe_mark(i))});
    } else if (roles[i] != 's' || !moves_system_) {
      turns.push_back({role_of_letter(roles[i]), probe_mark(i)});
    }
  }
  return turns;
}

// What an answer that calls a tool starts with, up to its JSON.
std::string ToolLayout::call_tag() const {
  const std::string& opening = gaps_.at({"user", "name"});
  const auto ending = gaps_.find({"user", ""});
  const std::string prompt = ending == gaps_.end() ? "" : ending->second;
  // The prompt may go on otherwise, as with an empty <think> where this has <tool_call>.
  auto start =
      static_cast<std::size_t>(std::ranges::mismatch(opening, prompt).in1 - opening.begin());
  if (start > 0 && start < prompt.size() && opening[start - 1] == '<') --start;
  const std::string tag = opening.substr(start, opening.find('{', start) - start);
  return modelfile_value(tag) ? tag : "";
}

std::string ToolLayout::go_body(const TurnLayout& turns) const {
  const auto turn = [](std::string_view role, std::string_view content) {
    return fmt::format(
        R"({{{{- template "beside" print $last ">{0}" }}}}{{{{ $last = "{0}" }}}}{1})", role,
        content);
  };
  const auto words = [&](const char* role, const char* value = ".Content") {
    return turn(role, turns.go_content(role, value));
  };
  std::string text = "{{- $last := \"\" }}{{ $due := -1 }}\n";
  text += "{{- range $i, $_ := .Messages }}\n  {{- if ";
  text += schema_place_ == SchemaPlace::First         ? "eq $i 0"
          : schema_place_ == SchemaPlace::AfterSystem ? R"(and (lt $due 0) (ne .Role "system"))"
                                                      : R"(eq .Role "user")";
  text += " }}{{ $due = $i }}{{ end }}\n{{- end }}\n{{- range $i, $_ := .Messages }}\n";
  text += fmt::format("  {{{{- if eq $i $due }}}}\n    {}\n  {{{{- end }}}}\n", kGoSchemas);
  text += "  {{- if eq .Role \"system\" }}" + (moves_system_ ? "" : words("system"));
  text += "\n  {{- else if eq .Role \"user\" }}\n    ";
  if (moves_system_) {
    text += "{{- if and $.System (eq (len (slice $.Messages $i)) 1) }}" +
            words("system", "$.System") + "{{ end }}\n    ";
  }
  text += words("user") + "\n  {{- else if eq .Role \"assistant\" }}\n    {{- if ";
  text += gaps_.contains({"assistant", "name"}) ? "or .Content (not .ToolCalls)" : "not .ToolCalls";
  text += " }}" + words("assistant") + "{{ end }}\n    {{- range .ToolCalls }}\n      ";
  text += turn("name", "{{ .Function.Name }}") + "\n      ";
  text += turn("arguments", R"({{ template "arguments" .Function.Arguments.String }})");
  text += "\n    {{- end }}\n  {{- else }}";
  text += turn("tool",
               quotes_results_ ? R"({{ template "arguments" json .Content }})" : "{{ .Content }}");
  return text + "\n  {{- end }}\n{{- end }}\n{{- template \"beside\" print $last \">\" }}";
}

std::string ToolLayout::go_template(const TurnLayout& turns) const {
  const auto json_printer = [](std::string_view name, const JsonStyle& style) {
    std::string text = replace_all(kGoJson, "NAME", name);
    text = replace_all(text, "LINE", go_literal(style.indent > 0 ? "\n" : ""));
    text = replace_all(text, "STEP", go_literal(std::string(style.indent, ' ')));
    return replace_all(text, "SPACE", go_literal(style.is_spaced ? " " : ""));
  };
  // From 0.30 on, Ollama renders the file's own Jinja template, which is exact, unless it sees one
  // of these words here.
  const std::string gaps =
      replace_all(replace_all(go_gaps("beside", gaps_), "tool_response", R"(tool\x5fresponse)"),
                  "TOOL_RESULTS", R"(TOOL\x5fRESULTS)");
  return turns.go_definitions() + json_printer("schema", schema_style_) +
         json_printer("arguments", argument_style_) + gaps +
         "{{- /* Ollama knows a call in an answer by this text. */}}\n"
         "{{- if false }}{{ if .ToolCalls }}" +
         call_tag() + "{{ end }}{{ end }}\n{{- if .Tools }}\n" + go_body(turns) +
         "\n{{- else }}\n" + turns.go_body() + "\n{{- end }}";
}

}  // namespace graft
