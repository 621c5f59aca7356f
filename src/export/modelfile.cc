#include "export/modelfile.h"

#include <fmt/format.h>

#include <algorithm>

#include "export/go_text.h"
#include "export/tool_layout.h"
#include "platform/error.h"

namespace graft {
namespace {

/// Ollama sets memory aside for the whole context. This is the longest row that trains by default.
constexpr Index kMaxContext = 8192;

std::string from_line(const Path& model) {
  const std::string name = "./" + model.filename().string();
  const std::optional<std::string> quoted = modelfile_value(name);
  if (!quoted) {
    fail_input("a Modelfile cannot name {}; choose a name of plain characters", model.string());
  }
  const bool is_plain = name.find_first_of(" \t\n\"") == std::string::npos;
  return fmt::format("FROM {}\n", is_plain ? name : *quoted);
}

/// The text of the token that Ollama puts before every prompt, or nothing.
std::string added_begin(const Tokenizer& tokenizer, const ModelfileSettings& settings) {
  if (!settings.begin || settings.adds_begin == 0) return "";
  const auto begin = static_cast<TokenId>(*settings.begin);
  // Where the file is silent, llama.cpp's default for each kind of tokenizer is its usual habit.
  const bool adds = settings.adds_begin.has_value() ||
                    tokenizer.encode("", {.add_special_tokens = true}) == std::vector{begin};
  return adds ? std::string(tokenizer.token(begin)) : "";
}

/// What the template takes besides the messages, and Ollama's does not.
void add_unread_inputs(const ExportedText& text, bool has_tools,
                       std::vector<std::string>& differences) {
  const Json question = Json::array({{{"role", "user"}, {"content", "Hello"}}});
  const auto with = [&](const char* name, const Json& value) {
    return text.render(Json{{"messages", question}, {name, value}});
  };
  if (with(ChatTemplate::kTimeVariable, "2001-02-03T04:05:06") !=
      with(ChatTemplate::kTimeVariable, "2007-08-09T10:11:12")) {
    differences.emplace_back("the date, which stays today's");
  }
  const Json tools = parse_json(R"([{"type": "function", "function": {"name": "f",
      "description": "F.", "parameters": {"type": "object", "properties": {}}}}])",
                                "tools");
  if (!has_tools &&
      (text.templates().contains("tool_use") || with("tools", tools) != with("tools", nullptr))) {
    differences.emplace_back("tools, which need Ollama 0.30 or later");
  }
}

Json with_system(Json variables, const std::optional<std::string>& system) {
  Json& messages = variables["messages"];
  const auto is_system = [](const Json& message) { return message.at("role") == "system"; };
  if (system && std::none_of(messages.begin(), messages.end(), is_system)) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *system}});
  }
  return variables;
}

/// `system` becomes the template's own default.
std::string template_line(const ExportedText& text, const ModelfileSettings& settings,
                          const std::optional<std::string>& system, Reporter& reporter) {
  if (!text.templates().contains("default")) return "TEMPLATE \"\"\"{{ .Prompt }}\"\"\"\n";
  const std::string begin = added_begin(text.tokenizer(), settings);
  bool lacks_begin = false;
  const auto without_begin = [&](std::optional<std::string> prompt) {
    if (prompt && prompt->starts_with(begin)) return std::optional(prompt->substr(begin.size()));
    lacks_begin = lacks_begin || prompt;
    return prompt;
  };
  const ToolPromptRenderer render_variables = [&](const Json& variables) {
    return without_begin(text.render(with_system(variables, system)));
  };
  const PromptRenderer render = [&](std::span<const Turn> turns) {
    Json messages = Json::array();
    for (const auto& [role, content] : turns) {
      messages.push_back({{"role", role}, {"content", content}});
    }
    return render_variables(Json{{"messages", std::move(messages)}});
  };
  std::optional<TurnLayout> layout = text.renders() ? TurnLayout::derive(render) : std::nullopt;
  if (!layout) {
    reporter.warning(
        "the chat template cannot be put in Ollama's template language, so the Modelfile has no "
        "TEMPLATE; write one before you use it");
    return "";
  }
  layout->set_frame(text.frame());
  std::vector<std::string> differences = layout->differences(render);
  if (lacks_begin) differences.push_back(fmt::format("the {} that Ollama puts first", begin));
  const std::optional<ToolLayout> tools =
      text.templates().contains("tool_use") ? std::nullopt : ToolLayout::derive(render_variables);
  add_unread_inputs(text, tools.has_value(), differences);
  if (!differences.empty()) {
    reporter.warning(fmt::format("the Modelfile differs from the chat template in: {}",
                                 fmt::join(differences, "; ")));
  }
  return fmt::format("TEMPLATE \"\"\"{}\"\"\"\n",
                     tools ? tools->go_template(*layout) : layout->go_template());
}

}  // namespace

std::string make_modelfile(const ExportedText& text, const ModelfileSettings& settings,
                           Reporter& reporter) {
  // A Modelfile's values have no escapes, but a template's literals do.
  const std::optional<std::string> system =
      text.system() ? modelfile_value(*text.system()) : std::nullopt;
  std::string lines =
      from_line(settings.model) +
      template_line(text, settings, system ? std::nullopt : text.system(), reporter);
  if (system) lines += fmt::format("SYSTEM {}\n", *system);
  for (const std::string name : {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}) {
    const Json value = settings.sampling.value(name, Json());
    if (!value.is_number()) continue;
    lines +=
        fmt::format("PARAMETER {} {}\n", name == "repetition_penalty" ? "repeat_penalty" : name,
                    value.get<double>());
  }
  for (const TokenId id : text.stop_tokens()) {
    const std::string token = text.tokenizer().decode(std::span(&id, 1), false);
    const std::optional<std::string> value = modelfile_value(token);
    if (value && !token.empty()) {
      lines += fmt::format("PARAMETER stop {}\n", *value);
    } else {
      reporter.warning(fmt::format("a Modelfile cannot hold the text of the end token {}", id));
    }
  }
  lines += fmt::format("PARAMETER num_ctx {}\n", std::min(settings.max_positions, kMaxContext));
  return lines;
}

Path modelfile_path(const Path& model) {
  constexpr std::size_t kMaxBytes = std::size_t{16} << 20;
  const Path usual = Path(model).replace_filename("Modelfile");
  const Path own = Path(model).replace_extension("Modelfile");
  std::error_code ignored;
  if (usual == model || exists(own, ignored)) {
    return own == model ? Path(model.string() + ".Modelfile") : own;
  }
  const bool is_free = !exists(usual, ignored) ||
                       (is_regular_file(usual, ignored) && file_size(usual, ignored) <= kMaxBytes &&
                        read_file(usual, kMaxBytes).starts_with(from_line(model)));
  return is_free ? usual : own;
}

}  // namespace graft
