#include "config/config_file.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "base/strings.h"
#include "config/suggestion.h"
#include "config/trl_config.h"
#include "data/columnar_input.h"
#include "data/encoding.h"
#include "data/text_input.h"
#include "platform/error.h"

namespace graft::config {
namespace {

/// Of the file, and of its values once their aliases are expanded.
constexpr std::size_t kMaxBytes = std::size_t{1} << 20;
constexpr int kMaxDepth = 32;

class ScalarCounter final : public YAML::EventHandler {
 public:
  int count = 0;

  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {
    ++count;
  }
  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {}
  void OnMapEnd() override {}
};

// YAML::Load passes over later documents, and YAML::LoadAll never returns from a stray comma.
bool has_second_document(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  ScalarCounter first;
  ScalarCounter second;
  ScalarCounter third;
  parser.HandleNextDocument(first);
  parser.HandleNextDocument(second);
  return second.count > 0 || parser.HandleNextDocument(third);
}

[[noreturn]] void refuse(const YAML::Node& node, const std::string& reason) {
  throw YAML::Exception(node.Mark(), reason);
}

void check_size(const YAML::Node& node, std::size_t bytes) {
  if (bytes > kMaxBytes) refuse(node, "the values come to more than the limit of 1 MiB");
}

Json scalar_as_json(const YAML::Node& node) {
  const bool plain = node.Tag() == "?";
  bool truth = false;
  long long whole = 0;
  double number = 0;
  if (plain && node.Scalar().size() > 1 && YAML::convert<bool>::decode(node, truth)) return truth;
  if (plain && YAML::convert<long long>::decode(node, whole)) return whole;
  if (plain && YAML::convert<double>::decode(node, number) && std::isfinite(number)) return number;
  return node.Scalar();
}

void append_json(const YAML::Node& node, int depth, std::string& json) {
  if (depth > kMaxDepth) refuse(node, fmt::format("values nest at most {} deep", kMaxDepth));
  check_size(node, json.size());
  if (node.IsNull() || node.IsScalar()) {
    json += node.IsNull() ? "null" : dump_json(scalar_as_json(node));
    return;
  }
  json += node.IsMap() ? '{' : '[';
  const char* separator = "";
  for (const auto& item : node) {
    json += std::exchange(separator, ", ");
    if (node.IsMap()) {
      if (!item.first.IsScalar()) refuse(item.first, "a key must be a name");
      json += dump_json(item.first.Scalar()) + ": ";
    }
    append_json(node.IsMap() ? item.second : static_cast<const YAML::Node&>(item), depth + 1, json);
  }
  json += node.IsMap() ? '}' : ']';
}

ConfigEntry read_entry(const YAML::Node& key, const YAML::Node& value) {
  if (!key.IsScalar()) refuse(key, "a key must be a name");
  ConfigEntry entry{.key = key.Scalar(), .line = key.Mark().line + 1};
  const auto is_plain = [](const YAML::Node& item) { return item.IsScalar(); };
  if (value.IsScalar()) {
    entry.form = ConfigEntry::Form::Scalar;
    entry.value = value.Scalar();
  } else if (value.IsMap() || !std::all_of(value.begin(), value.end(), is_plain)) {
    entry.form = value.IsMap() ? ConfigEntry::Form::Mapping : ConfigEntry::Form::Nested;
    append_json(value, 1, entry.value);
  } else if (value.IsSequence()) {
    entry.form = ConfigEntry::Form::List;
    for (const YAML::Node& item : value) {
      entry.value += (entry.value.empty() ? "" : ",") + item.Scalar();
      check_size(value, entry.value.size());
      entry.items.push_back(item.Scalar());
    }
  }
  return entry;
}

/// yaml-cpp names the rule that was broken, and the line where it noticed, which may be a later
/// one.
std::string explain(const YAML::ParserException& error, const std::string& text) {
  std::istringstream stream(text);
  std::string line;
  for (int number = 1; number <= error.mark.line + 1 && std::getline(stream, line); ++number) {
    const char* cause = nullptr;
    if (line.starts_with('\t')) cause = "YAML is indented with spaces, not tabs";
    if (line.starts_with("```")) cause = "remove the Markdown fence";
    if (line.find(":\u00A0") != std::string::npos) cause = "type a plain space, not a no-break one";
    if (cause != nullptr) return fmt::format("line {}: {}", number, cause);
  }
  return fmt::format("line {}: {}; write 'key: value', and quote text that has a colon or brackets",
                     error.mark.line + 1, error.msg);
}

std::vector<ConfigEntry> read_config_file(const std::string& path) {
  ColumnarInput columns;
  TextInput input(path, path, "", columns);
  const std::string text(input.view(0, kMaxBytes + 1));
  if (text.size() > kMaxBytes) fail_input("{} is larger than a config file's 1 MiB", path);
  try {
    check_decoded(text, input.encoding());
    if (has_second_document(text)) fail_input("{} holds several YAML documents; keep one", path);
    const YAML::Node root = YAML::Load(text);
    if (!root.IsMap()) fail_input("{}: expected lines such as 'rank: 8'", path);
    std::vector<ConfigEntry> entries;
    std::size_t bytes = 0;
    for (const auto& item : root) {
      bytes += entries.emplace_back(read_entry(item.first, item.second)).value.size();
      check_size(item.first, bytes);
    }
    return entries;
  } catch (const UndecodableText& error) {
    fail_input("{}, line {}: it is not valid {}; save the file as UTF-8", path,
               error.lines_before + 1, input.encoding());
  } catch (const YAML::ParserException& error) {
    fail_input("{}, {}", path, explain(error, text));
  } catch (const YAML::Exception& error) {
    fail_input("{}, line {}: {}", path, error.mark.line + 1, error.msg);
  }
}

void apply_entry(Option& target, ConfigEntry entry, const std::string& place) {
  if (target.is_positional || target.is_path_list || target.placeholder == "FILE" ||
      target.placeholder == "DIR") {
    entry.value = with_home(entry.value);
    for (std::string& item : entry.items) item = with_home(item);
  }
  if (entry.form == ConfigEntry::Form::Nested) {
    fail_input("{}: a list's items must be plain values", place);
  }
  if (entry.form == ConfigEntry::Form::Mapping && target.placeholder != "JSON") {
    fail_input("{} takes a value, not keys of its own; quote text that has a colon or braces",
               place);
  }
  if (entry.form == ConfigEntry::Form::List) return target.take_list(entry.items, place);
  if (entry.form != ConfigEntry::Form::Empty) target.take(entry.value, place);
}

}  // namespace

void apply_config_file(Schema& schema, Reporter& reporter) {
  const Option* file = schema.find("config");
  if (file == nullptr || !file->given) return;
  const std::string path = file->get();
  std::vector<std::string> keys;
  std::set<const Option*> overridden;
  for (const Option& own : schema.options()) {
    keys.push_back(lower_case(own.name));
    if (own.given || (!own.alternative.empty() && schema.given(own.alternative)))
      overridden.insert(&own);
  }
  std::vector<ConfigEntry> entries = read_config_file(path);
  if (is_trl_config(entries)) entries = from_trl_config(entries, path, schema, reporter);
  std::map<const Option*, int> lines;
  for (const ConfigEntry& entry : entries) {
    const std::string place = fmt::format("{}, line {}", path, entry.line);
    Option* target = schema.find(entry.key);
    if (target == nullptr) {
      fail_input("{}: unknown key '{:.100}'{}; the keys are the flags of graft train --help", place,
                 entry.key, suggestion(replace_all(lower_case(entry.key), "_", "-"), keys));
    }
    if (target == file) fail_input("{}: a config file cannot name another", place);
    const std::string named = place + ": " + lower_case(target->name);
    if (const auto [first, is_new] = lines.emplace(target, entry.line); !is_new) {
      fail_input("{} is already set on line {}; keep one", named, first->second);
    }
    if (!overridden.contains(target)) apply_entry(*target, entry, named);
  }
}

std::string with_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

}  // namespace graft::config
