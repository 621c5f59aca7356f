#include "tokenizer/sentencepiece_tokenizer.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/sentencepiece_model.h"
#include "tokenizer/token_settings.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

using Pipeline = TokenizerClass::Pipeline;
using enum TokenizerDescription::SpacePrefix;

// The settings in tokenizer_config.json that count only without a tokenizer.json.
struct Options {
  explicit Options(const Path& folder) {
    reading(folder / kConfigFile, [&](const Json& config) {
      const auto flag = [&](const char* key) -> std::optional<bool> {
        const Json* value = member(config, key);
        return value != nullptr ? std::optional(value->get<bool>()) : std::nullopt;
      };
      if (config.contains("legacy")) legacy = flag("legacy").value_or(false);
      adds_space_prefix = flag("add_prefix_space").value_or(true);
      adds_begin = flag("add_bos_token").value_or(false);
      adds_end = flag("add_eos_token").value_or(false);
      const auto extra = config.find("extra_special_tokens");
      lists_extra_tokens = config.contains("additional_special_tokens") ||
                           (extra != config.end() && !extra->is_object());
    });
  }

  std::optional<bool> legacy;
  bool adds_space_prefix = true;
  bool adds_begin = false;
  bool adds_end = false;
  /// Such a list takes the place of the model's own control pieces.
  bool lists_extra_tokens = false;
};

// A family's class has a fixed pipeline, and merges in the order of the ids.
TokenizerDescription with_fixed_pipeline(const SentencePieceModel& model, Pipeline pipeline,
                                         const Options& options, std::string_view source) {
  TokenizerDescription description;
  const auto any = [](const Piece& /*piece*/) { return true; };
  description.model = {.tokens = texts_of(model.pieces),
                       .merges = spell_merges(model.pieces, find_merges(model.pieces, any, source)),
                       .fuse_unknown = true,
                       .byte_fallback = true};
  if (pipeline == Pipeline::PiecesWithPrefix && options.adds_space_prefix) {
    description.space_prefix = options.legacy.value_or(false) ? UnlessPresent : FirstUnlessPresent;
  }
  return description;
}

// A declared token replaces the piece that has its id, unless another piece has its text.
void rename_pieces(const TokenSettings& settings, std::vector<Piece>& pieces) {
  std::unordered_set<std::string> kept;
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    if (!settings.declared().contains(static_cast<double>(id))) kept.insert(pieces[id].text);
  }
  for (const auto& [id, token] : settings.declared()) {
    const bool is_piece = id >= 0 && id < static_cast<double>(pieces.size());
    if (is_piece && !token.text.empty() && !kept.contains(token.text)) {
      pieces[static_cast<std::size_t>(id)].text = token.text;
    }
  }
}

// Matches the longest user-defined piece. Empty if there is none.
std::string user_defined_pattern(std::span<const Piece> pieces) {
  std::vector<std::string_view> texts;
  for (const Piece& piece : pieces) {
    if (piece.type == PieceType::UserDefined) texts.emplace_back(piece.text);
  }
  std::ranges::stable_sort(texts, std::greater(), [](auto text) { return text.size(); });
  std::string pattern;
  for (const std::string_view text : texts) {
    if (!pattern.empty()) pattern += '|';
    for (const char byte : text) {
      if (std::string_view(R"(\^$.|?*+()[]{})").find(byte) != std::string_view::npos) {
        pattern += '\\';
      }
      pattern += byte;
    }
  }
  return pattern;
}

// The generic class follows the model's own settings and scores.
TokenizerDescription with_own_pipeline(const SentencePieceModel& model, const Options& options,
                                       std::string_view source) {
  if (!model.normalization.empty()) {
    fail_input("{}: the normalization rule '{:.80}' is not supported", source, model.normalization);
  }
  const std::vector<Piece>& pieces = model.pieces;
  const auto is_normal = [](const Piece& piece) { return piece.type == PieceType::Normal; };
  std::vector<PieceMerge> merges = find_merges(pieces, is_normal, source);
  std::ranges::stable_sort(merges, std::greater(),
                           [&](auto one) { return pieces[one.piece].score; });
  TokenizerDescription description{.trims_spaces = model.trims_spaces};
  description.model = {.tokens = texts_of(pieces),
                       .merges = spell_merges(pieces, merges),
                       .fuse_unknown = true,
                       .byte_fallback = model.byte_fallback};
  if (model.adds_space_prefix) {
    description.space_prefix = options.legacy.value_or(true) ? Always : FirstUnlessPresent;
  }
  if (std::string pattern = user_defined_pattern(pieces); !pattern.empty()) {
    description.cuts = {std::move(pattern)};
    description.model.ignore_merges = true;
  }
  return description;
}

// The configs' tokens, then the pieces that are cut out like them.
std::vector<AddedToken> added_tokens(const SentencePieceModel& model, const TokenSettings& settings,
                                     const Options& options, bool is_generic) {
  std::vector<AddedToken> added;
  settings.add_to(added);
  std::unordered_set<std::string> known;
  for (AddedToken& token : added) {
    if (is_generic && model.adds_space_prefix) token.normalized = false;
    known.insert(token.text);
  }
  if (options.lists_extra_tokens) return added;
  for (const Piece& piece : model.pieces) {
    const bool is_control = piece.type == PieceType::Control;
    const bool is_cut = is_control || (piece.type == PieceType::UserDefined && !is_generic);
    if (is_cut && !known.contains(piece.text)) added.push_back({piece.text, is_control});
  }
  return added;
}

// Those that are no piece take the next ids. Returns the id of every token.
std::unordered_map<std::string, TokenId> number_tokens(const std::vector<AddedToken>& added,
                                                       TokenizerDescription& description) {
  std::vector<std::string>& tokens = description.model.tokens;
  std::unordered_map<std::string, TokenId> ids;
  for (TokenId id = 0; id < std::ssize(tokens); ++id) ids.emplace(tokens[id], id);
  for (const AddedToken& token : added) {
    if (token.text.empty()) continue;
    const auto [place, is_new] = ids.emplace(token.text, static_cast<TokenId>(tokens.size()));
    if (is_new) tokens.push_back(token.text);
    description.added_tokens[place->second] = token;
  }
  return ids;
}

}  // namespace

TokenizerDescription describe_sentencepiece_folder(const Path& folder) {
  const std::string source = (folder / kPiecesFile).string();
  SentencePieceModel model = read_sentencepiece_model(source);
  const TokenizerClass kind = tokenizer_class(folder);
  if (kind.pipeline == Pipeline::ByteLevel) {
    fail_input("{}: the model's tokenizer class does not read this file; add its tokenizer.json",
               source);
  }
  const bool is_generic = kind.pipeline == Pipeline::FromFiles;
  const Options options(folder);
  TokenSettings settings(folder);
  settings.set_defaults(is_generic ? model.named_tokens : kind.default_tokens);
  const std::vector<AddedToken> added = added_tokens(model, settings, options, is_generic);
  if (is_generic) rename_pieces(settings, model.pieces);
  TokenizerDescription description =
      is_generic ? with_own_pipeline(model, options, source)
                 : with_fixed_pipeline(model, kind.pipeline, options, source);
  description.named_tokens = settings.named_tokens();
  const auto ids = number_tokens(added, description);

  const auto named = [&](const auto& names, const char* name) -> std::vector<TokenId> {
    const auto text = names.find(name);
    if (text == names.end() || !ids.contains(text->second)) return {};
    return {ids.at(text->second)};
  };
  if (options.adds_begin) description.prefix = named(description.named_tokens, "bos_token");
  if (options.adds_end) description.suffix = named(description.named_tokens, "eos_token");
  if (kind.pipeline != Pipeline::PiecesWithPrefix) {
    for (const TokenId id :
         named(is_generic ? model.named_tokens : description.named_tokens, "unk_token")) {
      description.model.unknown = description.model.tokens[id];
    }
  }
  return description;
}

}  // namespace graft
