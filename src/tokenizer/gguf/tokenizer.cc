#include "tokenizer/gguf/tokenizer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/format_names.h"
#include "tokenizer/gguf/keys.h"
#include "tokenizer/pieces.h"

namespace graft {
namespace {

namespace keys = gguf_keys;
using enum VocabularyKind;

constexpr std::size_t kMaxMarkerBytes = 64;
constexpr std::string_view kWayOut = "use the model's Hugging Face folder instead";

using MergeTexts = std::vector<std::pair<std::string, std::string>>;

std::vector<double> read_scores(const Gguf& file) {
  if (!file.has(keys::kScores)) return {};
  if (!file.metadata().find(keys::kScores)->second.integers.empty()) {
    const std::span<const std::int64_t> whole = file.integers(keys::kScores);
    return {whole.begin(), whole.end()};
  }
  const std::span<const double> scores = file.reals(keys::kScores);
  return {scores.begin(), scores.end()};
}

bool is_run_of(std::string_view unit, std::string_view text) {
  return text.starts_with(unit) && replace_all(text, unit, "").empty();
}

// Without a tokenizer.model the converter gives all pieces one score, and only their order is left.
// That is the order of merging, but for the runs of spaces in vocabularies that descend from
// Llama's, which come first and are merged last.
void score_by_place(std::vector<Piece>& pieces) {
  const auto last_byte = std::ranges::find(pieces, "<0xFF>", &Piece::text);
  const bool has_late_spaces =
      pieces.size() >= 32000 && pieces.end() - last_byte > 1 && last_byte[1].text == "▁▁";
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    if (pieces[id].type != PieceType::Normal) continue;
    const bool is_late = has_late_spaces && is_run_of(kSpaceMark, pieces[id].text);
    pieces[id].score = is_late ? -1e9F : -static_cast<float>(id);
  }
}

// Real scores fall as the ids rise. Converters that have none write one value, or the ids.
bool has_real_scores(std::span<const Piece> pieces) {
  float before = -std::numeric_limits<float>::infinity();
  for (const Piece& piece : pieces) {
    if (piece.type == PieceType::Normal && piece.score < std::exchange(before, piece.score))
      return true;
  }
  return false;
}

/// Whether a token only fills a row of the embedding.
bool is_padding(std::string_view token, std::size_t id) {
  return token.empty() || (token.starts_with("[PAD") && token == padding_text(id));
}

std::vector<Piece> read_pieces(const Gguf& file) {
  const std::span<const std::string> tokens = file.texts(keys::kTokens);
  if (tokens.empty() || tokens.size() > kMaxTokens) {
    file.refuse(keys::kTokens, fmt::format("but must hold from 1 to {} tokens", kMaxTokens));
  }
  const std::span<const std::int64_t> types = file.integers(keys::kTypes);
  const std::vector<double> scores = read_scores(file);
  for (const auto& [key, size] :
       {std::pair(keys::kTypes, types.size()), std::pair(keys::kScores, scores.size())}) {
    if (file.has(key) && size != tokens.size()) {
      fail_input("{}: '{}' has {} values for {} tokens; convert the model again", file.source(),
                 key, size, tokens.size());
    }
  }
  std::vector<Piece> pieces(tokens.size());
  for (std::size_t id = 0; id < tokens.size(); ++id) {
    const auto refuse = [&](std::string_view fault) {
      fail_input("{}: token {} {}; convert the model again", file.source(), id, fault);
    };
    const std::int64_t type = types.empty() ? 1 : types[id];
    const double score = scores.empty() ? 0 : scores[id];
    if (!utf8::is_valid(tokens[id])) refuse("is not UTF-8");
    if (type < 0 || type > 6) refuse(fmt::format("has the unknown type {}", type));
    if (std::isnan(score)) refuse("has a score that is not a number");
    // Type 0 is "undefined". Older converters gave padding other types than Unused.
    if (is_padding(tokens[id], id)) {
      pieces[id] = {.text = padding_text(id), .type = PieceType::Unused};
    } else {
      pieces[id] = {tokens[id], static_cast<float>(std::clamp(score, -1e38, 1e38)),
                    type == 0 ? PieceType::Normal : static_cast<PieceType>(type)};
    }
  }
  return pieces;
}

/// The converter respells added runs of U+2581 with spaces, and overwrites their score, which was
/// the highest.
void restore_space_runs(std::vector<Piece>& pieces) {
  std::set<std::string> taken;
  for (const Piece& piece : pieces) {
    if (is_run_of(kSpaceMark, piece.text)) taken.insert(piece.text);
  }
  for (Piece& piece : pieces) {
    if (piece.type != PieceType::UserDefined || !is_run_of(" ", piece.text)) continue;
    std::string marks = replace_all(piece.text, " ", kSpaceMark);
    if (taken.contains(marks)) continue;
    piece.text = std::move(marks);
    piece.score = std::numeric_limits<float>::max();
  }
}

/// For a vocabulary that lists no merges. Pieces that have no scores get them. Among equal scores,
/// longer parts go first: a run grows from its left, as in SentencePiece.
MergeTexts merges_by_score(std::vector<Piece>& pieces, std::string_view source) {
  if (!has_real_scores(pieces)) score_by_place(pieces);
  const auto usable = [](const Piece& piece) {
    return piece.type == PieceType::Normal ||
           (piece.type == PieceType::UserDefined && is_run_of(kSpaceMark, piece.text));
  };
  std::vector<PieceMerge> merges = find_merges(pieces, usable, source);
  std::stable_sort(merges.begin(), merges.end(), [&](PieceMerge a, PieceMerge b) {
    const Piece& first = pieces[a.piece];
    const Piece& second = pieces[b.piece];
    if (first.score != second.score) return first.score > second.score;
    if (a.left_bytes != b.left_bytes) return a.left_bytes > b.left_bytes;
    return first.text.size() > second.text.size();
  });
  return spell_merges(pieces, merges);
}

MergeTexts read_merges(const Gguf& file) {
  const std::span<const std::string> texts = file.texts(keys::kMerges);
  if (texts.empty() || texts.size() > kMaxMerges) {
    file.refuse(keys::kMerges, fmt::format("but must hold from 1 to {} merges", kMaxMerges));
  }
  MergeTexts merges;
  merges.reserve(texts.size());
  for (const std::string& text : texts) {
    const std::size_t space = text.find(' ', 1);
    if (space == std::string::npos || !utf8::is_valid(text)) {
      fail_input("{}: merge {} is not two tokens in UTF-8 with a space between them", file.source(),
                 merges.size());
    }
    merges.emplace_back(text.substr(0, space), text.substr(space + 1));
  }
  return merges;
}

VocabularyKind read_kind(const Gguf& file) {
  const std::string name = file.text(keys::kModel);
  // Ollama's converter gives this kind's name as that of a pre-tokenizer.
  if (name == name_of(Pieces) && file.text(keys::kPre, "") == name_of(PiecesWithMerges)) {
    return PiecesWithMerges;
  }
  for (const VocabularyKind kind : {Merges, Pieces, PiecesWithMerges}) {
    if (name == name_of(kind)) return kind;
  }
  file.refuse(keys::kModel,
              fmt::format("which is not supported; these are: {}, {}, {}", name_of(Merges),
                          name_of(Pieces), name_of(PiecesWithMerges)));
}

const NamedPreTokenizer& read_pre_tokenizer(const Gguf& file, VocabularyKind kind) {
  const std::string name = kind == Merges ? file.text(keys::kPre, "") : std::string(name_of(kind));
  std::string known;
  for (const NamedPreTokenizer& pre : named_pre_tokenizers()) {
    if (pre.name == name) return pre;
    known.append(known.empty() ? "" : ", ").append(pre.name);
  }
  if (name.empty() || name == "default") {
    file.refuse(keys::kPre,
                "so the file does not say how text is cut into words; convert the "
                "model again with a current llama.cpp");
  }
  file.refuse(keys::kPre,
              fmt::format("which is not supported; {}. Supported are: {}", kWayOut, known));
}

// Ids beyond the vocabulary are a config class's defaults, which the converter copies and llama.cpp
// passes over.
std::optional<TokenId> role_id(const Gguf& file, VocabularyKind kind, std::string_view role) {
  std::int64_t fallback = -1;
  if (kind == Pieces) {
    if (role == "unk") fallback = 0;
    if (role == "bos") fallback = 1;
    if (role == "eos") fallback = 2;
  }
  const std::int64_t id = file.integer(keys::id_of(role), fallback);
  const std::span<const std::string> tokens = file.texts(keys::kTokens);
  if (id < 0 || id >= std::ssize(tokens) || is_padding(tokens[id], id)) return std::nullopt;
  return static_cast<TokenId>(id);
}

// The converter leaves some added tokens unmarked in vocabularies of pieces. One that the file
// names or a template spells, such as [INST], and that no merge makes, can only have been one.
void mark_lost_tokens(const Gguf& file, VocabularyKind kind, const BpeSpec& model,
                      std::vector<Piece>& pieces) {
  std::map<std::string, Piece*, std::less<>> candidates;
  const auto opens = [](std::string_view text) {
    return text.starts_with('<') || text.starts_with('[');
  };
  for (Piece& piece : pieces) {
    if (piece.type == PieceType::Normal && piece.text.size() > 1 && opens(piece.text)) {
      candidates[piece.text] = &piece;
    }
  }
  for (const auto& [left, right] : model.merges) {
    if (opens(left)) candidates.erase(left + right);
  }
  const auto mark = [&](std::string_view text) {
    const auto found = candidates.find(text);
    if (found != candidates.end()) found->second->type = PieceType::Control;
  };
  for (const char* role : {"bos", "eos", "unk", "pad"}) {
    if (const std::optional<TokenId> id = role_id(file, kind, role)) mark(pieces[*id].text);
  }
  for (const auto& [name, text] : load_templates(file)) {
    for (std::size_t at = 0; at < text.size(); ++at) {
      const std::string_view rest = std::string_view(text).substr(at, kMaxMarkerBytes);
      if (opens(rest)) mark(rest.substr(0, rest.find(rest[0] == '<' ? '>' : ']') + 1));
    }
  }
}

void add_tokens(std::span<const Piece> pieces, VocabularyKind kind,
                TokenizerDescription& description) {
  for (TokenId id = 0; id < std::ssize(pieces); ++id) {
    const Piece& piece = pieces[id];
    if (!is_added(piece.type)) continue;
    const bool is_marker = is_printed_marker(kind, piece.text);
    description.added_tokens[id] = {.text = piece.text,
                                    .special = piece.type != PieceType::UserDefined || is_marker};
  }
}

TokenizerDescription::SpacePrefix read_space_prefix(const Gguf& file, VocabularyKind kind) {
  using enum TokenizerDescription::SpacePrefix;
  const std::string scheme = file.text(keys::kPrependScheme, "");
  const bool is_usual =
      kind == Pieces && !lacks_space_prefix(file.text("general.architecture", ""));
  if (scheme == "never" || !file.flag(keys::kSpacePrefix, is_usual || !scheme.empty()))
    return Never;
  if (scheme.empty()) return Always;
  if (scheme == "always") return UnlessPresent;
  if (scheme == "first") return FirstUnlessPresent;
  file.refuse(keys::kPrependScheme, "but must be always, first or never");
}

void read_roles(const Gguf& file, VocabularyKind kind, bool adds_begin,
                TokenizerDescription& description) {
  for (const std::string role : {"bos", "eos", "unk", "sep", "pad", "mask"}) {
    // Naming an ordinary token would make transformers cut it out of every text.
    const std::optional<TokenId> id = role_id(file, kind, role);
    if (!id || !description.added_tokens.contains(*id)) continue;
    description.named_tokens[role + "_token"] = description.model.tokens[*id];
    if (role == "unk" && !description.is_byte_level) {
      description.model.unknown = description.model.tokens[*id];
    }
  }
  const auto added_for = [&](const char* role, bool by_default) -> std::vector<TokenId> {
    // As in llama.cpp, since some published files of this kind wrongly turn it off.
    const bool always = by_default && kind == PiecesWithMerges;
    if (!always && !file.flag(keys::adds(role), by_default)) return {};
    if (const std::optional<TokenId> id = role_id(file, kind, role)) return {*id};
    if (!file.has(keys::adds(role))) return {};
    file.refuse(keys::id_of(role),
                fmt::format("but '{}' needs one of the file's tokens", keys::adds(role)));
  };
  description.prefix = added_for("bos", adds_begin);
  description.suffix = added_for("eos", false);
}

// Unlike llama.cpp, this passes over ordinary tokens: </s> is HTML in some vocabularies, and the
// converter sets some ids whatever the vocabulary.
std::vector<TokenId> find_end_tokens(const Gguf& file, const TokenizerDescription& description) {
  const VocabularyKind kind = read_kind(file);
  std::vector<TokenId> ends;
  const auto add = [&](TokenId id) {
    if (std::ranges::find(ends, id) == ends.end()) ends.push_back(id);
  };
  for (const std::string_view role : {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"}) {
    const std::optional<TokenId> id = role_id(file, kind, role);
    if (id && (role == "eos" || description.added_tokens.contains(*id))) add(*id);
  }
  const bool has_messages = has_several_messages_a_turn(description);
  for (const auto& [id, token] : description.added_tokens) {
    if ((token.text == "</s>" && !token.special) || (token.text == "<|end|>" && has_messages)) {
      continue;
    }
    if (is_end_token_text(token.text)) add(id);
  }
  return ends;
}

}  // namespace

bool has_tokenizer(const Gguf& file) {
  const std::string name = file.text(keys::kModel, "none");
  return name != "none" && name != "no_vocab";
}

TemplateSet load_templates(const Gguf& file) {
  TemplateSet templates;
  for (const auto& [key, value] : file.metadata()) {
    const bool is_named = key.starts_with(keys::kNamedTemplate);
    if (!is_named && key != keys::kTemplate) continue;
    std::string text = file.text(key);
    if (!utf8::is_valid(text) || !utf8::is_valid(key)) {
      fail_input("{}: a chat template is not UTF-8; convert the model again", file.source());
    }
    if (text.empty()) continue;
    templates[is_named ? key.substr(keys::kNamedTemplate.size()) : "default"] = std::move(text);
  }
  return templates;
}

TokenizerDescription describe_tokenizer(const Gguf& file) {
  if (!has_tokenizer(file)) fail_input("{} has no tokenizer; {}", file.source(), kWayOut);
  for (const char* key :
       {"tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"}) {
    if (file.flag(key, false)) file.refuse(key, "which is not supported");
  }
  const VocabularyKind kind = read_kind(file);
  const NamedPreTokenizer pre = kind == Pieces
                                    ? NamedPreTokenizer{.adds_begin = true, .is_byte_level = false}
                                    : read_pre_tokenizer(file, kind);
  TokenizerDescription description{.is_byte_level = pre.is_byte_level,
                                   .composes = file.flag(keys::kComposes, pre.composes),
                                   .cuts = pre.cuts};
  BpeSpec& model = description.model;
  model.ignore_merges = pre.ignores_merges;
  model.byte_fallback = model.fuse_unknown = !pre.is_byte_level;

  std::vector<Piece> pieces = read_pieces(file);
  if (!pre.is_byte_level) restore_space_runs(pieces);
  model.merges = kind == Pieces ? merges_by_score(pieces, file.source()) : read_merges(file);
  if (!pre.is_byte_level) {
    mark_lost_tokens(file, kind, model, pieces);
    description.space_prefix = read_space_prefix(file, kind);
  }
  model.tokens = texts_of(pieces);
  add_tokens(pieces, kind, description);
  read_roles(file, kind, pre.adds_begin, description);
  restore_lost_settings(kind, description);

  // Padding at the end only fills the embedding's rows.
  while (!model.tokens.empty() && is_padding(model.tokens.back(), model.tokens.size() - 1)) {
    model.tokens.pop_back();
  }
  return description;
}

TextAssets load_text_assets(const Gguf& file) {
  TokenizerDescription description = describe_tokenizer(file);
  std::vector<TokenId> ends = find_end_tokens(file, description);
  auto named_tokens = description.named_tokens;
  return {.tokenizer = make_tokenizer(std::move(description), file.source()),
          .named_tokens = std::move(named_tokens),
          .eos = role_id(file, read_kind(file), "eos"),
          .end_tokens = std::move(ends),
          .templates = load_templates(file)};
}

}  // namespace graft
