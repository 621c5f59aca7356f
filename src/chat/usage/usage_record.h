#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/chat_format.h"
#include "graft/options.h"

// What a result says about how it is to be used. docs/results.md has the format.
namespace graft {

/// The record's place in a folder, and in a GGUF file's metadata.
inline constexpr const char* kUsageFile = "graft.json";
inline constexpr const char* kUsageKey = "graft.usage";

/// The model that an adapter was trained on.
struct BaseRecord {
  /// As the user gave it.
  std::string name;
  bool on_hub = false;
  /// Where it was. Empty if that is not known.
  Path path;
  /// From `model_identity`. Release 0.1.0 has only `ModelWeights::fingerprint`.
  std::string identity;
  std::optional<std::uint64_t> fingerprint;
  /// That of the base's own record.
  std::string merged;
  Quantize quantize = Quantize::None;
  Recompute recompute = Recompute::AsForward;
};

/// The fields of `DataOptions` that say how a row becomes a prompt and an answer.
struct Columns {
  std::string prompt;
  std::string completion;
  std::string prompt_template;
  std::vector<std::string> ignored;

  bool names_prompt() const { return !prompt.empty() || !prompt_template.empty(); }
  /// These, with whatever `data` names in their place.
  Columns under(const DataOptions& data) const;
};

struct UsageRecord {
  /// Nothing if `path`, a folder or a GGUF file, has none. Both throw InputError.
  static std::optional<UsageRecord> read(const Path& path);
  static UsageRecord parse(std::string_view text, const std::string& source);
  std::string text() const;
  bool is_empty() const { return text() == UsageRecord().text(); }

  /// Only an adapter has one.
  std::optional<BaseRecord> base;
  /// A hash of the adapters that are merged into a model, or empty. A quantised merge may differ
  /// from its base by too little for an identity to show.
  std::string merged;
  SavedPrompt prompt;
  std::vector<std::string> allow_dropped;
  std::vector<TokenId> stop_tokens;
  Columns columns;
  /// Under RawPrompts::All, the templates that the saved one stands in for.
  std::optional<TemplateSet> chat_templates;
};

/// The JSON object `variables` with those of `others` set in it. Each may be empty for none.
std::string merge_variables(const std::string& variables, const std::string& others);

}  // namespace graft
