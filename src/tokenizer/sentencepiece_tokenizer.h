#pragma once

#include "platform/file.h"
#include "tokenizer/tokenizer_description.h"

namespace graft {

/// The tokenizer that transformers builds for a folder with a tokenizer.model and no
/// tokenizer.json.
TokenizerDescription describe_sentencepiece_folder(const Path& folder);

}  // namespace graft
