#pragma once

#include <string>
#include <string_view>

#include "chat/usage/usage_record.h"

// Other runtimes read no record, so its part of the prompt is written into the chat template.
namespace graft {

/// Who renders a saved template. llama.cpp sets some variables whether or not its caller did.
enum class TemplateReader { Transformers, LlamaCpp };

/// `templates` with `prompt` as their defaults. `chat` has the tokenizer and these templates.
TemplateSet portable_templates(TemplateSet templates, const SavedPrompt& prompt,
                               const ChatFormat& chat, TemplateReader reader);

/// A template as it was before `portable_templates`.
std::string without_defaults(std::string_view source);

}  // namespace graft
