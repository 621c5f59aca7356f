#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graft/options.h"
#include "text/chat_format.h"

// How a result is to be used. docs/results.md has the format.
namespace graft {

/// The record's place in a folder, and in a GGUF file's metadata.
inline constexpr const char* kUsageFile = "graft.json";
inline constexpr const char* kUsageKey = "graft.usage";

/// The model that an adapter was trained on.
struct BaseRecord {
  /// As the user gave it.
  std::string name;
  /// Where it was. Empty if that is not known.
  Path path;
  /// From `model_identity`. Release 0.1.0 has only `Checkpoint::fingerprint`.
  std::string identity;
  std::optional<std::uint64_t> fingerprint;
};

/// The fields of `DataOptions` that say how a row becomes a prompt and an answer.
struct Columns {
  std::string prompt;
  std::string completion;
  std::string prompt_template;
  std::vector<std::string> ignored;
};

struct UsageRecord {
  /// Nothing if `path`, a folder or a GGUF file, has none. Both throw InputError.
  static std::optional<UsageRecord> read(const Path& path);
  static UsageRecord parse(std::string_view text, const std::string& source);
  std::string text() const;

  /// Only an adapter has one.
  std::optional<BaseRecord> base;
  std::optional<std::string> system;
  /// A JSON object, or empty.
  std::string template_kwargs;
  RawPrompts raw = RawPrompts::None;
  std::vector<TokenId> stop_tokens;
  Columns columns;
  /// Under RawPrompts::All, the templates that the saved one stands in for.
  TemplateSet chat_templates;
};

/// What is in force for a model, or for an adapter on it.
struct Usage {
  /// The options win over the adapter, which wins over the model. `adapter` may be empty.
  static Usage load(const Path& model, const Path& adapter, const ChatOptions& options);
  /// The same for an adapter that is in no file, from its record's text and its saved templates.
  static Usage load(const Path& model, std::string_view record, const TemplateSet& templates,
                    const ChatOptions& options);

  UsageRecord record;
  /// The folder or GGUF file whose tokenizer is used, if it has one.
  Path tokenizer;
  /// Without the record's defaults. Empty if neither model nor adapter has one.
  TemplateSet templates;
  /// What errors call them.
  std::string template_name;
};

/// `assets` are those of `usage.tokenizer`. `unix_time` pins the date that a template may print.
ChatFormat make_chat_format(const Usage& usage, TextAssets assets, const ChatOptions& options,
                            Reporter& reporter, std::optional<std::int64_t> unix_time = {});

/// Who renders a saved template. llama.cpp sets some variables whether or not its caller did.
enum class TemplateReader { Transformers, LlamaCpp };

/// `usage.templates` for another runtime, with the record's system message, variables and raw mode
/// as their defaults. `assets` are those of `usage.tokenizer`.
TemplateSet portable_templates(const Usage& usage, const TextAssets& assets, TemplateReader reader);

/// Writes the record, the tokenizer and the portable templates into `folder`, each atomically.
void save_usage(const Usage& usage, const Path& folder, Reporter& reporter);

}  // namespace graft
