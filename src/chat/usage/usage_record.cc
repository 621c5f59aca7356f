#include "chat/usage/usage_record.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

#include "base/json.h"
#include "base/paths.h"
#include "formats/gguf.h"
#include "platform/error.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

constexpr int kUsageFormat = 1;
constexpr std::size_t kMaxUsageBytes = std::size_t{16} << 20;

// In the order of their enums.
constexpr std::array<std::string_view, 4> kRawNames = {"none", "templated", "pairs", "all"};
constexpr std::array<std::string_view, 4> kQuantizeNames = {"none", "q8_0", "q4_k", "nf4"};
constexpr std::array<std::string_view, 2> kRecomputeNames = {"as-converted", "as-forward"};
constexpr std::array<std::string_view, 2> kSystemRoles = {"system", "developer"};

template <class Value>
void read_field(const Json& object, const char* key, Value& value) try {
  if (const Json* found = member(object, key)) value = found->get<Value>();
} catch (const Json::exception& error) {
  fail_input("`{}` is not valid: {}", key, error.what());
}

template <class Choice>
void read_choice(const Json& object, const char* key, std::span<const std::string_view> names,
                 Choice& choice) {
  std::string name(names[static_cast<std::size_t>(choice)]);
  read_field(object, key, name);
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail_input("`{}` cannot be '{:.40}'", key, name);
  choice = static_cast<Choice>(found - names.begin());
}

std::string home_prefix() {
  const char* home = std::getenv("HOME");
  return Path(home != nullptr ? home : "/") / "";
}

// Results are shared, so they do not name the user.
std::string without_home(const std::string& path) {
  const std::string home = home_prefix();
  return home.size() > 1 && path.starts_with(home) ? "~/" + path.substr(home.size()) : path;
}

std::string with_home(const std::string& path) {
  return path.starts_with("~/") ? home_prefix() + path.substr(2) : path;
}

// These two read the record's own keys, which are also those of run.json.
void read_weight_settings(const Json& json, BaseRecord& base) {
  read_choice(json, "quantize", kQuantizeNames, base.quantize);
  read_choice(json, "recompute", kRecomputeNames, base.recompute);
}

void read_flags(const Json& json, UsageRecord& record) {
  if (member(json, "system") != nullptr) read_field(json, "system", record.prompt.system.emplace());
  read_field(json, "allow-dropped", record.allow_dropped);
  read_field(json, "prompt-column", record.columns.prompt);
  read_field(json, "completion-column", record.columns.completion);
  read_field(json, "prompt-template", record.columns.prompt_template);
  read_field(json, "ignore-fields", record.columns.ignored);
}

void read_fingerprint(const Json& json, const char* key, BaseRecord& base) {
  std::string hex;
  read_field(json, key, hex);
  if (!hex.empty()) base.fingerprint = std::strtoull(hex.c_str(), nullptr, 16);
}

UsageRecord record_of(const Json& json) {
  if (!json.is_object()) fail_input("it must hold a JSON object");
  if (const Json* format = member(json, "format"); format == nullptr || *format != kUsageFormat) {
    fail_input("this release reads only `format` {}; use a newer one", kUsageFormat);
  }
  UsageRecord record;
  if (const Json* saved = member(json, "base")) {
    BaseRecord& base = record.base.emplace();
    std::string path;
    read_field(*saved, "name", base.name);
    base.name = with_home(base.name);
    read_field(*saved, "on-hub", base.on_hub);
    read_field(*saved, "path", path);
    base.path = with_home(path);
    read_field(*saved, "identity", base.identity);
    read_field(*saved, "merged", base.merged);
    read_fingerprint(*saved, "fingerprint", base);
    read_weight_settings(*saved, base);
  }
  read_flags(json, record);
  read_field(json, "merged", record.merged);
  read_choice(json, "system-role", kSystemRoles, record.prompt.as_developer);
  read_choice(json, "raw", kRawNames, record.prompt.raw);
  read_field(json, "prompt-prefix", record.prompt.frame.prefix);
  read_field(json, "prompt-suffix", record.prompt.frame.suffix);
  if (const Json* variables = member(json, "chat-template-kwargs")) {
    if (!variables->is_object()) fail_input("`chat-template-kwargs` must be an object");
    record.prompt.variables = dump_json(*variables);
  }
  std::vector<Json> stops;
  read_field(json, "stop-tokens", stops);
  for (const Json& id : stops) {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() > std::numeric_limits<TokenId>::max()) {
      fail_input("`stop-tokens` must be token ids");
    }
    record.stop_tokens.push_back(id.get<TokenId>());
  }
  if (member(json, "chat-templates") != nullptr) {
    read_field(json, "chat-templates", record.chat_templates.emplace());
  }
  return record;
}

// Release 0.1.0 kept the flags in run.json, and none of them with a checkpoint.
std::optional<UsageRecord> record_of_run(const Path& folder) {
  std::error_code unknown;
  const Path place = std::filesystem::canonical(folder, unknown);
  const bool is_checkpoint = place.parent_path().filename() == "saves";
  const Path file = (is_checkpoint ? place.parent_path().parent_path() : folder) / "run.json";
  if (!is_file(file)) return std::nullopt;
  const Json run = read_json_object(file);
  const Json* inputs = member(run, "inputs");
  const Json* settings = member(run, "settings");
  // Other programs write files of this name too.
  if (inputs == nullptr || settings == nullptr || !run.contains("model_fingerprint")) return {};
  try {
    UsageRecord record;
    read_flags(*inputs, record);
    read_field(*inputs, "chat-template-kwargs", record.prompt.variables);
    if (member(*inputs, "raw") != nullptr) {
      // The flags for conversations show that the data had some.
      const bool had_chats = !record.prompt.is_empty() || inputs->contains("chat-template");
      record.prompt.raw = had_chats ? RawPrompts::Pairs : RawPrompts::All;
    }
    if (const Json* method = member(*settings, "method"); method != nullptr && *method == "lora") {
      BaseRecord& base = record.base.emplace();
      read_field(run, "model", base.name);
      read_fingerprint(run, "model_fingerprint", base);
      read_weight_settings(*settings, base);
    }
    return record;
  } catch (const InputError& error) {
    fail_input("{} is damaged: {}", file.string(), error.what());
  }
}

}  // namespace

Columns Columns::under(const DataOptions& data) const {
  Columns all = {data.prompt_column, data.completion_column, data.prompt_template,
                 data.ignore_fields};
  if (!all.names_prompt() && (prompt.empty() || prompt != all.completion)) {
    all.prompt = prompt;
    all.prompt_template = prompt_template;
  }
  if (all.completion.empty() && completion != all.prompt) all.completion = completion;
  for (const std::string& name : ignored) {
    if (std::ranges::count(all.ignored, name) == 0) all.ignored.push_back(name);
  }
  return all;
}

std::optional<UsageRecord> UsageRecord::read(const Path& path) {
  if (is_gguf_file(path)) {
    const std::string text = Gguf::open(path).text(kUsageKey, "");
    if (text.empty()) return std::nullopt;
    return parse(text, fmt::format("{}: '{}'", path.string(), kUsageKey));
  }
  const Path file = path / kUsageFile;
  if (!is_present(file)) return record_of_run(path);
  return parse(read_file(file, kMaxUsageBytes), file.string());
}

UsageRecord UsageRecord::parse(std::string_view text, const std::string& source) {
  const Json json = parse_json(text, source);
  try {
    return record_of(json);
  } catch (const InputError& error) {
    fail_input("{}: {}", source, error.what());
  }
}

std::string UsageRecord::text() const {
  const auto set = [](Json& object, const char* key, const auto& value) {
    if (!value.empty()) object[key] = value;
  };
  const auto set_choice = [](Json& object, const char* key, const auto& names, auto choice) {
    if (choice != decltype(choice){}) object[key] = names.at(static_cast<std::size_t>(choice));
  };
  Json json = {{"format", kUsageFormat}};
  if (prompt.system) json["system"] = *prompt.system;
  set_choice(json, "system-role", kSystemRoles, prompt.as_developer);
  if (!prompt.variables.empty()) {
    json["chat-template-kwargs"] = parse_json(prompt.variables, option("chat-template-kwargs"));
  }
  set_choice(json, "raw", kRawNames, prompt.raw);
  set(json, "prompt-prefix", prompt.frame.prefix);
  set(json, "prompt-suffix", prompt.frame.suffix);
  set(json, "allow-dropped", allow_dropped);
  set(json, "stop-tokens", stop_tokens);
  set(json, "prompt-column", columns.prompt);
  set(json, "completion-column", columns.completion);
  set(json, "prompt-template", columns.prompt_template);
  set(json, "ignore-fields", columns.ignored);
  if (!base) set(json, "merged", merged);
  if (chat_templates) json["chat-templates"] = *chat_templates;
  if (base) {
    Json saved = {{"name", without_home(base->name)}};
    if (base->on_hub) saved["on-hub"] = true;
    set(saved, "path", without_home(base->path));
    set_choice(saved, "quantize", kQuantizeNames, base->quantize);
    if (base->recompute == Recompute::AsConverted) saved["recompute"] = kRecomputeNames[0];
    if (base->fingerprint) saved["fingerprint"] = fmt::format("{:016x}", *base->fingerprint);
    set(saved, "merged", base->merged);
    set(saved, "identity", base->identity);
    json["base"] = std::move(saved);
  }
  return dump_json(json, 2) + "\n";
}

std::string merge_variables(const std::string& variables, const std::string& others) {
  Json all = Json::object();
  for (const std::string* text : {&variables, &others}) {
    if (text->empty()) continue;
    if (const Json given = parse_json(*text, option("chat-template-kwargs")); given.is_object()) {
      all.update(given);
    }
  }
  return all.empty() ? "" : dump_json(all);
}

}  // namespace graft
