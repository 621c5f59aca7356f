#pragma once

#include "base/json_fwd.h"
#include "formats/gguf.h"
#include "platform/file.h"

// How a model or an adapter says that it is to be sampled: in generation_config.json, whose names
// are used here, or in a GGUF file's `general.sampling.*`.
namespace graft {

inline constexpr const char* kGenerationFile = "generation_config.json";

/// An object of those that a folder or a GGUF file sets. The values are not checked.
Json saved_sampling(const Path& model);
Json saved_sampling(const Gguf& file);

void set_gguf_sampling(const Json& sampling, GgufMetadata& metadata);

/// Sets them in `config`, the contents of a generation_config.json.
void set_folder_sampling(const Json& sampling, Json& config);

}  // namespace graft
