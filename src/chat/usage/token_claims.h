#pragma once

#include <string>
#include <string_view>

#include "tokenizer/text_assets.h"

// A tokenizer is too large to go with each version of an adapter that another process sends. Its
// added tokens go in its place, since those are what a fine-tune changes.
namespace graft {

/// A JSON object of the ids of the tokens that `folder`'s tokenizer.json adds, or empty.
std::string token_claims(const Path& folder);

/// Throws InputError, naming `source`, unless `tokenizer` gives each of those tokens that id.
void check_token_claims(std::string_view claims, const Tokenizer& tokenizer,
                        const std::string& source);

}  // namespace graft
