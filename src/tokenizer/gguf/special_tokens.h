#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>

#include "base/json_fwd.h"
#include "graft/gguf.h"
#include "platform/file.h"

namespace graft {

/// Tokens by their role ("bos", "eot", ...), as llama.cpp's converter finds them in a folder.
struct GgufSpecialTokens {
  std::map<std::string, std::int64_t> ids;
  /// Whether the token is added to every text.
  std::map<std::string, bool> are_added;

  void write(GgufMetadata& metadata) const;
};

/// `tokenizer` is the folder's tokenizer.json, or null. Ids from `id_bound` on are passed over.
GgufSpecialTokens read_gguf_special_tokens(const Path& folder, const Json& tokenizer,
                                           std::span<const std::string> roles,
                                           std::int64_t id_bound);

}  // namespace graft
