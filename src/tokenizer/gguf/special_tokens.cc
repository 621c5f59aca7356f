#include "tokenizer/gguf/special_tokens.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/json.h"
#include "tokenizer/gguf/keys.h"
#include "tokenizer/pieces.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

Json value_of(const Json& object, const std::string& key) {
  const Json* value = member(object, key);
  return value != nullptr ? *value : Json();
}

bool is_set(const Json& value) { return !value.empty() && value != ""; }

// Null if that part of a post-processor's template is no special token.
Json token_of(const Json& part) { return value_of(value_of(part, "SpecialToken"), "id"); }

bool is_text(const Json& part, const char* name) {
  return value_of(value_of(part, "Sequence"), "id") == name;
}

// The converter lets the post-processor fill in and overrule the names in tokenizer_config.json.
class RoleFinder {
 public:
  RoleFinder(Json config, std::span<const std::string> roles)
      : config_(std::move(config)), roles_(roles.begin(), roles.end()) {}

  void read_post_processor(const Json& section) {
    if (!is_set(name("bos")) && is_set(name("cls"))) name("bos") = name("cls");
    if (!is_set(name("eos")) && is_set(name("sep"))) name("eos") = name("sep");
    if (section.is_null()) return;
    for (const Json& step : section.value("processors", Json::array({section}))) {
      if (value_of(step, "type") == "ByteLevel") {
        result_.are_added.emplace("bos", false);
        result_.are_added.emplace("eos", false);
      } else if (value_of(step, "type") == "TemplateProcessing") {
        read_template(step);
      }
    }
  }

  GgufSpecialTokens finish(const Json& added_tokens, const Json& model, std::int64_t id_bound) {
    for (const std::string& role : roles_) {
      const auto take = [&](const Json& id) {
        if (id.is_number_unsigned() && id.get<double>() < static_cast<double>(id_bound)) {
          result_.ids.emplace(role, id.get<std::int64_t>());
        }
      };
      if (const Json adds = value_of(config_, "add_" + role + "_token"); adds.is_boolean()) {
        result_.are_added.emplace(role, adds.get<bool>());
      }
      const Json text = name(role).is_object() ? value_of(name(role), "content") : name(role);
      for (const Json& token : added_tokens) {
        if (!config_.empty() && value_of(token, "content") == text) take(value_of(token, "id"));
      }
      const std::string key = role + "_token_id";
      const bool is_outer = member(model, key) != nullptr;
      take(is_outer ? value_of(model, key) : value_of(value_of(model, "text_config"), key));
    }
    return result_;
  }

 private:
  Json& name(const std::string& role) {
    return names_.try_emplace(role, value_of(config_, role + "_token")).first->second;
  }

  void read_template(const Json& step) {
    const Json& single = step.at("single");
    const Json first = single.size() > 1 ? token_of(single.front()) : Json();
    const Json last = single.size() > 1 ? token_of(single.back()) : Json();
    if (is_set(first)) {
      if (first != name("bos") && first != name("cls")) {
        if (!is_set(name("bos"))) name("bos") = first;
        if (!is_set(name("cls"))) name("cls") = first;
      }
      result_.are_added["bos"] = first == name("bos") || first == name("cls");
    }
    if (is_set(last)) {
      if (!config_.empty() && last != name("eos")) demote_end();
      name("eos") = last;
      result_.are_added["eos"] = true;
    }
    read_pair(value_of(step, "pair"), first, last);
  }

  // The config's end token makes way for the post-processor's.
  void demote_end() {
    for (const char* role : {"eot", "eom"}) {
      if (std::ranges::find(roles_, role) != roles_.end()) continue;
      roles_.emplace_back(role);
      name(role) = name("eos");
      return;
    }
  }

  void read_pair(const Json& pair, const Json& first, const Json& last) {
    if (!pair.is_array() || pair.empty()) return;
    const std::size_t begin = is_set(first) && token_of(pair.front()) == first ? 1 : 0;
    const std::size_t end = pair.size() - (is_set(last) && token_of(pair.back()) == last ? 1 : 0);
    if (end < begin + 3 || !is_text(pair[begin], "A") || !is_text(pair[end - 1], "B")) return;
    const auto separates = [&](const Json& part) {
      const Json token = token_of(part);
      return is_set(token) && (token == name("sep") || token == name("eos"));
    };
    const bool adds = (separates(pair[begin + 1]) && !is_set(last)) ||
                      (end == begin + 4 && separates(pair[begin + 2]));
    result_.are_added["sep"] = adds;
    if (adds && !is_set(name("sep"))) name("sep") = name("eos");
  }

  Json config_;
  std::map<std::string, Json> names_;
  std::vector<std::string> roles_;
  GgufSpecialTokens result_;
};

}  // namespace

void GgufSpecialTokens::write(GgufMetadata& metadata) const {
  for (const auto& [role, id] : ids) metadata[gguf_keys::id_of(role)] = GgufValue::u32(id);
  for (const auto& [role, is_added] : are_added) {
    if (role == "bos" || role == "eos" || role == "sep") {
      metadata[gguf_keys::adds(role)] = GgufValue::flag(is_added);
    }
  }
}

GgufSpecialTokens read_gguf_special_tokens(const Path& folder, const Json& tokenizer,
                                           std::span<const std::string> roles,
                                           std::int64_t id_bound) {
  RoleFinder finder(read_if_present(folder / kConfigFile), roles);
  if (!tokenizer.is_null()) finder.read_post_processor(value_of(tokenizer, "post_processor"));
  return finder.finish(value_of(tokenizer, "added_tokens"), read_if_present(folder / "config.json"),
                       id_bound);
}

}  // namespace graft
