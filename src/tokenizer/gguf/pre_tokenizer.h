#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "tokenizer/format_names.h"
#include "tokenizer/pipeline/bpe.h"

namespace graft {

/// The pre-tokenizer of llama.cpp that cuts and merges text as a tokenizer.json does. `tokenizer`
/// is that file, known to be valid, and `model` what was read from it. Of several, a `preferred`
/// one is taken. Throws InputError, beginning with `source`, if there is none.
const NamedPreTokenizer& find_pre_tokenizer(const Json& tokenizer, const BpeSpec& model,
                                            std::span<const std::string> preferred,
                                            std::string_view source);

}  // namespace graft
