#include "chat/usage/token_claims.h"

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {

std::string token_claims(const Path& folder) {
  const Path file = folder / kTokenizerFile;
  if (!is_file(file)) return "";
  // The list comes before the vocabulary, which need not be parsed.
  struct Done {};
  Json claims = Json::object();
  bool in_list = false;
  const auto watch = [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth == 1 && event == Json::parse_event_t::key) {
      if (in_list) throw Done();
      in_list = value == "added_tokens";
    } else if (in_list && depth == 2 && event == Json::parse_event_t::object_end) {
      claims[value.at("content").get<std::string>()] = value.at("id").get<TokenId>();
    }
    return in_list || depth == 0;
  };
  try {
    std::ignore = Json::parse(read_file(file, kMaxJsonFileBytes), watch);
  } catch (const Done&) {
    return dump_json(claims);
  } catch (const Json::exception& error) {
    fail_input("{}: {}", file.string(), error.what());
  }
  return dump_json(claims);
}

void check_token_claims(std::string_view claims, const Tokenizer& tokenizer,
                        const std::string& source) {
  if (claims.empty()) return;
  const Json ids = parse_json(claims, source);
  for (const auto& item : ids.items()) {
    if (const std::optional<TokenId> id = tokenizer.find(item.key()); id && item.value() == *id) {
      continue;
    }
    fail_input(
        "{} has a tokenizer of its own, with the token '{:.100}', and only a file can bring that; "
        "serve it with @adapter or @adapter-dir",
        source, item.key());
  }
}

}  // namespace graft
