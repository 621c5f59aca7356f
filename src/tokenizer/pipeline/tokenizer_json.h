#pragma once

#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "tokenizer/pipeline/spec.h"

namespace graft {

/// Reads the text of a `tokenizer.json`. Throws InputError, beginning with `source`.
TokenizerSpec parse_tokenizer_json(std::string_view json, std::string_view source);

/// The same, once it is parsed.
TokenizerSpec read_tokenizer_json(const Json& root, std::string_view source);

/// The steps of the section "normalizer" or "pre_tokenizer" of a valid tokenizer.json.
std::vector<const Json*> steps_in(const Json& root, const char* section);

/// Reads `{"content": ..., "lstrip": ...}`. Throws Json::exception if it is malformed.
AddedToken parse_added_token(const Json& token, bool special_by_default);

}  // namespace graft
