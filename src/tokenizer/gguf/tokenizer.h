#pragma once

#include "formats/gguf.h"
#include "tokenizer/text_assets.h"
#include "tokenizer/tokenizer_description.h"

namespace graft {

bool has_tokenizer(const Gguf& file);

TemplateSet load_templates(const Gguf& file);

/// The tokenizer from which the converter made `file`, as far as the file tells.
TokenizerDescription describe_tokenizer(const Gguf& file);

TextAssets load_text_assets(const Gguf& file);

}  // namespace graft
