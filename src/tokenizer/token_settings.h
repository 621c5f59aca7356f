#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "platform/file.h"
#include "tokenizer/pipeline/added_tokens.h"

namespace graft {

/// What the files beside tokenizer.json or tokenizer.model say about tokens.
class TokenSettings {
 public:
  /// add_bos_token and add_eos_token are not read: beside a tokenizer.json, transformers 5 drops
  /// them and leaves the matter to the post-processor.
  explicit TokenSettings(const Path& folder);

  /// For the names, such as "bos_token", that the files do not mention.
  void set_defaults(const std::map<std::string, std::string>& named_tokens);

  std::map<std::string, std::string> named_tokens() const;

  /// The named tokens and those listed as extra.
  std::set<std::string> special_texts() const;

  /// By the id that the file gives, which only orders them.
  const std::map<double, AddedToken>& declared() const { return declared_; }

  /// Extends the tokenizer's own added tokens. Those that have a name become special.
  void add_to(std::vector<AddedToken>& tokens) const;

 private:
  void read_special(const Json& file);
  std::vector<AddedToken> special_tokens() const;

  /// No added_tokens_decoder, so the two older files count.
  bool is_legacy_ = true;
  std::map<double, AddedToken> declared_;
  std::map<std::string, AddedToken> named_;
  /// Names that are set to null.
  std::set<std::string> unset_;
  std::vector<AddedToken> extra_;
};

}  // namespace graft
