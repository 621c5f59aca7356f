#include "tokenizer/token_settings.h"

#include <array>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/pipeline/tokenizer_json.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

// In the order in which transformers gives ids to those that the vocabulary lacks.
constexpr std::array kStandardNames = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

const Json::object_t& members(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}

AddedToken special_token(const Json& token) {
  if (token.is_string()) return {.text = token.get<std::string>(), .special = true};
  AddedToken result = parse_added_token(token, true);
  result.special = true;
  return result;
}

}  // namespace

TokenSettings::TokenSettings(const Path& folder) {
  reading(folder / kConfigFile, [&](const Json& config) {
    if (const Json* split = member(config, "split_special_tokens"); split && split->get<bool>()) {
      fail_input("{}: split_special_tokens is not supported; set it to false",
                 (folder / kConfigFile).string());
    }
    read_special(config);
    const Json* declared = member(config, "added_tokens_decoder");
    is_legacy_ = declared == nullptr;
    if (is_legacy_) return;
    for (const auto& [id, token] : members(*declared)) {
      const Json number = parse_json(id, (folder / kConfigFile).string() + ": a token's id");
      declared_[number.get<double>()] = parse_added_token(token, false);
    }
  });
  if (!is_legacy_) return;
  reading(folder / kSpecialTokensFile, [&](const Json& file) { read_special(file); });
  reading(folder / kAddedTokensFile, [&](const Json& file) {
    for (const auto& [text, id] : members(file)) {
      declared_[id.get<double>()] = {.text = text, .normalized = true};
    }
  });
}

void TokenSettings::set_defaults(const std::map<std::string, std::string>& named_tokens) {
  for (const auto& [name, text] : named_tokens) {
    if (!unset_.contains(name)) named_.try_emplace(name, special_token(text));
  }
}

std::map<std::string, std::string> TokenSettings::named_tokens() const {
  std::map<std::string, std::string> texts;
  for (const auto& [name, token] : named_) texts[name] = token.text;
  return texts;
}

std::set<std::string> TokenSettings::special_texts() const {
  std::set<std::string> texts;
  for (const AddedToken& token : special_tokens()) texts.insert(token.text);
  return texts;
}

void TokenSettings::add_to(std::vector<AddedToken>& tokens) const {
  const std::set<std::string> special = special_texts();
  std::set<std::string> known;
  for (const AddedToken& token : tokens) known.insert(token.text);
  for (const auto& [id, token] : declared_) {
    if (!known.insert(token.text).second && is_legacy_) continue;
    const bool is_special = is_legacy_ && special.contains(token.text);
    tokens.push_back(is_special ? special_token(token.text) : token);
  }
  for (const AddedToken& token : special_tokens()) {
    if (known.insert(token.text).second) tokens.push_back(token);
  }
  std::set<std::string_view> named;
  for (const auto& [name, token] : named_) named.insert(token.text);
  for (AddedToken& token : tokens) token.special |= named.contains(token.text);
}

void TokenSettings::read_special(const Json& file) {
  for (const auto& [key, value] : members(file)) {
    const bool is_extra = key == "extra_special_tokens" || key == "additional_special_tokens";
    if (is_extra && value.is_object()) {
      for (const auto& [name, token] : members(value)) named_[name] = special_token(token);
    } else if (is_extra) {
      for (const Json& token : value) extra_.push_back(special_token(token));
    } else if (key.ends_with("_token") && (value.is_string() || value.is_object())) {
      named_[key] = special_token(value);
    } else if (key.ends_with("_token") && value.is_null()) {
      unset_.insert(key);
    }
  }
}

std::vector<AddedToken> TokenSettings::special_tokens() const {
  std::vector<AddedToken> special;
  for (const char* name : kStandardNames) {
    if (named_.contains(name)) special.push_back(named_.at(name));
  }
  for (const auto& [name, token] : named_) special.push_back(token);
  special.insert(special.end(), extra_.begin(), extra_.end());
  return special;
}

}  // namespace graft
