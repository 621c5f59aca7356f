#include "tokenizer/gguf/vocabulary.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <utility>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/gguf/keys.h"
#include "tokenizer/gguf/pre_tokenizer.h"
#include "tokenizer/gguf/special_tokens.h"
#include "tokenizer/pieces.h"
#include "tokenizer/pipeline/added_tokens.h"
#include "tokenizer/pipeline/tokenizer_json.h"
#include "tokenizer/sentencepiece_model.h"
#include "tokenizer/text_assets.h"
#include "tokenizer/token_settings.h"
#include "tokenizer/tokenizer.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

/// A folder's tokenizer.json, as AutoTokenizer has it.
struct JsonVocabulary {
  /// The file's name.
  std::string source;
  Tokenizer tokenizer;
  /// Without the added tokens that follow the model's own.
  TokenId model_size = 0;
  std::map<TokenId, AddedToken> added;
  /// The texts of the tokens that the configs name or list.
  std::set<std::string> named;
};

constexpr float kAddedScore = -1000;
constexpr float kPaddingScore = -10000;

Piece padding(std::size_t id) { return {padding_text(id), kPaddingScore, PieceType::Unused}; }

bool looks_special(std::string_view text) {
  const auto is_within = [&](std::string_view open, std::string_view close) {
    return text.starts_with(open) && text.ends_with(close);
  };
  return text == "<pad>" || text == "<mask>" || text == "<2mass>" || text == "[@BOS@]" ||
         is_within("<|", "|>") || is_within("<｜", "｜>") || is_within("<unused", ">");
}

// llama.cpp looks for user-defined tokens before it replaces spaces.
Piece added_piece(std::string_view text, bool is_special) {
  if (is_special || looks_special(text))
    return {std::string(text), kAddedScore, PieceType::Control};
  return {replace_all(text, kSpaceMark, " "), kAddedScore, PieceType::UserDefined};
}

bool is_byte_token(std::string_view text) {
  return text.size() == 6 && text.starts_with("<0x") && text.ends_with('>') &&
         std::isxdigit(text[3] & 0xFF) != 0 && std::isxdigit(text[4] & 0xFF) != 0;
}

void check_fits(const JsonVocabulary& vocabulary, std::int64_t size) {
  if (vocabulary.tokenizer.size() <= size) return;
  fail_input(
      "{}: the tokenizer has {} tokens but the model only {}, and llama.cpp needs a row of the "
      "embedding for each; remove '{:.80}' and any later added tokens",
      vocabulary.source, vocabulary.tokenizer.size(), size,
      vocabulary.tokenizer.token(static_cast<TokenId>(size)));
}

// The ways in which llama.cpp's converter lists a folder's tokens. `size` is the model's.

/// From tokenizer.model's pieces. With `json_tokens`, the "added_tokens" of a tokenizer.json, only
/// tokens that are marked special are control tokens.
std::vector<Piece> list_pieces(const Path& folder, std::vector<Piece> pieces, std::int64_t size,
                               const Json* json_tokens) {
  while (std::ssize(pieces) < size) pieces.push_back(padding(pieces.size()));
  pieces.resize(size);
  // The converter does not ask SentencePiece which pieces are user-defined.
  for (Piece& piece : pieces) {
    if (piece.type == PieceType::UserDefined) piece.type = PieceType::Normal;
  }
  const auto put = [&](const Json& id, Piece piece) {
    const auto place = id.get<double>();
    if (place >= 0 && place < static_cast<double>(size)) {
      pieces[static_cast<std::size_t>(place)] = std::move(piece);
    }
  };
  const auto declared = [&](const Json& token) -> Piece {
    const auto text = token.at("content").get<std::string>();
    const Json* flag = member(token, "special");
    const bool is_special = flag != nullptr && flag->get<bool>();
    if (json_tokens == nullptr) return added_piece(text, is_special);
    return {text, kAddedScore, is_special ? PieceType::Control : PieceType::UserDefined};
  };
  reading(folder / kAddedTokensFile, [&](const Json& file) {
    for (const auto& [text, id] : file.items())
      put(id, {text, kAddedScore, PieceType::UserDefined});
  });
  reading(folder / kConfigFile, [&](const Json& config) {
    const Json* tokens = member(config, "added_tokens_decoder");
    if (tokens == nullptr) return;
    for (const auto& [id, token] : tokens->items()) {
      put(parse_json(id, (folder / kConfigFile).string() + ": a token's id"), declared(token));
    }
  });
  if (json_tokens == nullptr) return pieces;
  for (const Json& token : *json_tokens) {
    if (const Json* id = member(token, "id"); id && id->is_number()) put(*id, declared(token));
  }
  return pieces;
}

/// Without scores or padding. Only named tokens are control tokens.
std::vector<Piece> list_as_pieces(const JsonVocabulary& vocabulary, std::int64_t size) {
  check_fits(vocabulary, size);
  std::vector<Piece> pieces;
  for (TokenId id = 0; id < vocabulary.tokenizer.size(); ++id) {
    const std::string text(vocabulary.tokenizer.token(id));
    if (text.empty()) fail_input("{}: no token has the id {}", vocabulary.source, id);
    const bool is_own = id < vocabulary.model_size;
    PieceType type = is_own ? PieceType::Normal : PieceType::UserDefined;
    if (vocabulary.named.contains(text)) type = PieceType::Control;
    if (is_own && is_byte_token(text)) type = PieceType::Byte;
    pieces.push_back({text, kAddedScore, type});
  }
  return pieces;
}

/// Without scores.
std::vector<Piece> list_merged_tokens(const JsonVocabulary& vocabulary, std::int64_t size) {
  check_fits(vocabulary, size);
  const Tokenizer& tokenizer = vocabulary.tokenizer;
  std::vector<Piece> pieces;
  for (TokenId id = 0; id < size; ++id) {
    std::string text(tokenizer.token(id));
    const auto added = vocabulary.added.find(id);
    if (added == vocabulary.added.end()) {
      pieces.push_back(text.empty() ? padding(id) : Piece{std::move(text)});
      continue;
    }
    if (!added->second.normalized) text = tokenizer.decode(tokenizer.encode(text), false);
    pieces.push_back(added_piece(text, added->second.special));
  }
  return pieces;
}

namespace keys = gguf_keys;
using Source = VocabularyRecipe::Source;

constexpr std::int64_t kAnyId = std::int64_t{1} << 32;

JsonVocabulary load_vocabulary(const Path& folder, TokenizerSpec spec) {
  const TokenizerClass kind = tokenizer_class(folder);
  TokenSettings settings(folder);
  settings.set_defaults(kind.default_tokens);
  settings.add_to(spec.added_tokens);
  const std::vector<AddedToken> added = spec.added_tokens;
  const auto model_size = static_cast<TokenId>(spec.model.tokens.size());
  const std::string source = (folder / kTokenizerFile).string();
  JsonVocabulary vocabulary{.source = source,
                            .tokenizer = Tokenizer(std::move(spec), source),
                            .model_size = model_size,
                            .named = settings.special_texts()};
  for (AddedToken token : added) {
    token.special |= kind.makes_extra_special && vocabulary.named.contains(token.text);
    if (const auto id = vocabulary.tokenizer.find(token.text)) vocabulary.added[*id] = token;
  }
  return vocabulary;
}

class VocabularyWriter {
 public:
  VocabularyWriter(const Path& folder, const VocabularyRecipe& recipe, std::int64_t size,
                   GgufMetadata& metadata, Reporter& reporter)
      : folder_(folder),
        recipe_(recipe),
        size_(size),
        metadata_(metadata),
        reporter_(reporter),
        config_(read_if_present(folder / kConfigFile)),
        has_pieces_(is_present(folder / kPiecesFile)) {
    if (!is_present(folder / kTokenizerFile)) return;
    json_ = read_json_object(folder / kTokenizerFile);
    TokenizerSpec spec = read_tokenizer_json(json_, (folder / kTokenizerFile).string());
    json_.erase("model");  // By far the largest part.
    model_ = spec.model;
    vocabulary_ = load_vocabulary(folder, std::move(spec));
  }

  void write() {
    const auto source =
        std::ranges::find_if(recipe_.sources, [&](Source each) { return is_there(each); });
    if (source != recipe_.sources.end()) {
      list_tokens(*source);
    } else if (has_byte_fallback()) {
      list_tokens_scored_by_merges();
    } else {
      fail_input(
          "{} lacks the {} from which this model's vocabulary is written; copy it from the "
          "original model",
          folder_.string(), has_pieces_ ? kTokenizerFile : kPiecesFile);
    }
    for (Piece& piece : pieces_) {
      if (std::ranges::find(recipe_.visible_tokens, piece.text) != recipe_.visible_tokens.end()) {
        piece.type = PieceType::UserDefined;
      }
    }
    if (vocabulary_) mark_added_tokens();
    write_tokens();
    write_settings();
    write_special_tokens();
    write_templates();
    if (!vocabulary_) return;
    warn_of_stripping_tokens();
    deny_begin_token();
  }

 private:
  bool has_byte_fallback() const { return vocabulary_ && model_.byte_fallback; }

  bool is_there(Source source) const {
    if (source == Source::Pieces || source == Source::PiecesAndJsonTokens) return has_pieces_;
    if (!vocabulary_) return false;
    if (source == Source::Merges) return true;
    // The converter goes by the name of the class, which a folder that Graft saved has lost.
    if (source == Source::MergesIfByteLevelClass) return !has_byte_fallback();
    const Json* decoder = member(json_, "decoder");
    return has_byte_fallback() && decoder != nullptr && decoder->at("type") == "Sequence";
  }

  void list_tokens(Source source) {
    if (source == Source::Pieces || source == Source::PiecesAndJsonTokens) {
      SentencePieceModel model = read_sentencepiece_model(folder_ / kPiecesFile);
      if (!model.normalization.empty() || model.trims_spaces) {
        warn("llama.cpp does not normalize text as tokenizer.model asks");
      }
      const Json added = vocabulary_ ? json_.value("added_tokens", Json()) : Json();
      pieces_ = list_pieces(folder_, std::move(model.pieces), size_,
                            source == Source::Pieces ? nullptr : &added);
    } else if (source == Source::JsonAsPieces) {
      list_tokens_scored_by_merges();
    } else if (source == Source::JsonAsPiecesWithMerges) {
      kind_ = VocabularyKind::PiecesWithMerges;
      pieces_ = list_as_pieces(*vocabulary_, size_);
      // This kind has its pre-tokenizer built in.
      if (find_pre_tokenizer(json_, model_, {}, vocabulary_->source).is_byte_level) {
        fail_input("{}: this model's tokenizer may not be byte-level", vocabulary_->source);
      }
    } else {
      kind_ = VocabularyKind::Merges;
      pre_ =
          &find_pre_tokenizer(json_, model_, recipe_.preferred_pre_tokenizers, vocabulary_->source);
      pieces_ = list_merged_tokens(*vocabulary_, size_);
    }
  }

  // Without a tokenizer.model the converter stops, or gives no scores. The order of the merges
  // stands in for them.
  void list_tokens_scored_by_merges() {
    pieces_ = list_as_pieces(*vocabulary_, size_);
    for (std::size_t rank = model_.merges.size(); rank-- > 0;) {
      const auto& [left, right] = model_.merges[rank];
      pieces_.at(vocabulary_->tokenizer.find(left + right).value()).score =
          -static_cast<float>(rank);
    }
    for (const auto& [id, token] : vocabulary_->added) {
      if (!token.special) pieces_[id].text = replace_all(token.text, kSpaceMark, " ");
      pieces_[id].type = token.special ? PieceType::Control : PieceType::UserDefined;
    }
  }

  // llama.cpp looks in a text only for the tokens that are marked so.
  void mark_added_tokens() {
    for (const auto& [id, token] : vocabulary_->added) {
      if (id >= std::ssize(pieces_)) continue;
      PieceType& type = pieces_[id].type;
      if (type == PieceType::Byte || is_added(type)) continue;
      pieces_[id].text = token.text;
      type = token.special ? PieceType::Control : PieceType::UserDefined;
    }
  }

  void write_tokens() {
    // llama.cpp loads only a file with a token for each of the model's rows.
    while (std::ssize(pieces_) < size_) {
      pieces_.push_back({.text = padding_text(pieces_.size()), .type = PieceType::Unused});
    }
    std::vector<std::int64_t> types;
    std::vector<float> scores;
    std::set<std::string_view> seen;
    for (const Piece& piece : pieces_) {
      if (!seen.insert(piece.text).second) {
        fail_input("{}: the token '{:.80}' would have two ids, which llama.cpp does not allow",
                   folder_.string(), piece.text);
      }
      types.push_back(static_cast<std::int64_t>(piece.type));
      scores.push_back(piece.score);
    }
    metadata_[keys::kModel] = GgufValue::text(std::string(name_of(kind_)));
    if (kind_ != VocabularyKind::PiecesWithMerges) {
      metadata_[keys::kPre] =
          GgufValue::text(std::string(pre_ != nullptr ? pre_->name : "default"));
    }
    metadata_[keys::kTokens] = GgufValue::array(texts_of(pieces_));
    metadata_[keys::kTypes] = GgufValue::array(GgufType::I32, std::move(types));
    if (kind_ != VocabularyKind::Merges) metadata_[keys::kScores] = GgufValue::array(scores);
    if (kind_ == VocabularyKind::Pieces) return;
    if (model_.merges.empty()) {
      fail_input("{}: llama.cpp does not load a vocabulary without merges", vocabulary_->source);
    }
    std::vector<std::string> merges;
    merges.reserve(model_.merges.size());
    for (const auto& [left, right] : model_.merges) {
      merges.push_back(replace_all(left, " ", "Ġ") + " " + replace_all(right, " ", "Ġ"));
    }
    metadata_[keys::kMerges] = GgufValue::array(std::move(merges));
  }

  void write_settings() {
    const auto copy_flag = [&](const char* from, const char* to) {
      if (const Json* value = member(config_, from); value != nullptr && value->is_boolean()) {
        metadata_[to] = GgufValue::flag(value->get<bool>());
      }
    };
    copy_flag("clean_up_tokenization_spaces", keys::kCleanSpaces);
    using enum VocabularyRecipe::SpacePrefix;
    if (recipe_.space_prefix == FromConfig) copy_flag("add_prefix_space", keys::kSpacePrefix);
    if (recipe_.space_prefix == Off && kind_ != VocabularyKind::Merges) {
      metadata_[keys::kSpacePrefix] = GgufValue::flag(false);
    }
    for (const Json* step : steps_in(json_, "normalizer")) {
      if (step->at("type") == "NFC") metadata_[keys::kComposes] = GgufValue::flag(true);
    }
    for (const Json* step : steps_in(json_, "pre_tokenizer")) {
      const Json* scheme = member(*step, "prepend_scheme");
      if (step->at("type") == "Metaspace" && scheme != nullptr && scheme->is_string()) {
        metadata_[keys::kPrependScheme] = GgufValue::text(scheme->get<std::string>());
      }
    }
  }

  void write_special_tokens() {
    const std::vector<std::string> roles = {"bos", "eos", "unk", "sep", "pad", "mask"};
    const std::int64_t bound = kind_ == VocabularyKind::Pieces ? std::ssize(pieces_) : kAnyId;
    GgufSpecialTokens special = read_gguf_special_tokens(folder_, json_, roles, bound);
    for (const auto& [role, text] : recipe_.default_tokens) {
      const auto found = std::ranges::find(pieces_, text, &Piece::text);
      if (found != pieces_.end()) special.ids.emplace(role, found - pieces_.begin());
    }
    special.write(metadata_);
    for (const VocabularyRecipe::Override& change : recipe_.overrides) {
      if (change.if_size.value_or(size_) != size_) continue;
      if (change.end_of_turn) {
        const std::vector<std::string> role = {"eot"};
        special = read_gguf_special_tokens(folder_, json_, role, kAnyId);
        special.ids.emplace("eot", *change.end_of_turn);
        special.write(metadata_);
      }
      if (change.adds_begin) metadata_[keys::adds("bos")] = GgufValue::flag(*change.adds_begin);
    }
  }

  // Those that transformers finds, which the converter may miss. Python reads all line ends alike.
  void write_templates() {
    TemplateSet templates = load_templates(folder_);
    if (is_present(folder_ / kTemplateFile)) {
      for (auto& [name, text] : templates) {
        text = replace_all(replace_all(text, "\r\n", "\n"), "\r", "\n");
      }
    }
    set_gguf_templates(templates, metadata_);
  }

  void warn_of_stripping_tokens() {
    const auto name = metadata_.find("general.name");
    const bool strips = name != metadata_.end() && name->second.texts.size() == 1 &&
                        is_stripped_by_name(name->second.texts[0]);
    std::vector<std::string_view> changed;
    for (const auto& [id, token] : vocabulary_->added) {
      if (id >= std::ssize(pieces_) || pieces_[id].type == PieceType::Byte) continue;
      if (token.lstrip || token.single_word || (token.rstrip && !strips)) {
        changed.emplace_back(token.text);
      }
    }
    if (!changed.empty()) {
      warn(
          fmt::format("GGUF has no place for the lstrip, rstrip or single_word of {} added tokens, "
                      "such as '{:.80}', so text beside them may get other ids",
                      changed.size(), changed[0]));
    }
  }

  // Where the file is silent, llama.cpp may put one before each text.
  void deny_begin_token() {
    const bool by_default = pre_ == nullptr || pre_->adds_begin;
    if (!by_default || metadata_.contains(keys::adds("bos"))) return;
    if (vocabulary_->tokenizer.encode("", {.add_special_tokens = true}).empty()) {
      metadata_[keys::adds("bos")] = GgufValue::flag(false);
    }
  }

  void warn(std::string_view message) {
    reporter_.warning(fmt::format("{}: {}", folder_.string(), message));
  }

  const Path& folder_;
  const VocabularyRecipe& recipe_;
  std::int64_t size_;
  GgufMetadata& metadata_;
  Reporter& reporter_;
  Json config_;
  bool has_pieces_;
  // These three are empty without a tokenizer.json.
  Json json_;
  BpeSpec model_;
  std::optional<JsonVocabulary> vocabulary_;

  VocabularyKind kind_ = VocabularyKind::Pieces;
  const NamedPreTokenizer* pre_ = nullptr;
  std::vector<Piece> pieces_;
};

// Each character but a letter or digit of ASCII becomes an underscore.
std::string as_key(std::string_view name) {
  std::string key;
  for (const char byte : name) {
    if (!utf8::is_continuation(byte)) key += std::isalnum(byte & 0xFF) != 0 ? byte : '_';
  }
  return key;
}

}  // namespace

void add_gguf_vocabulary(const Path& folder, const VocabularyRecipe& recipe,
                         std::int64_t vocabulary_size, GgufMetadata& metadata, Reporter& reporter) {
  require_tokenizer(folder);
  if (vocabulary_size < 1 || static_cast<std::size_t>(vocabulary_size) > kMaxTokens) {
    fail_input("{}: a vocabulary must have from 1 to {} tokens, not {}", folder.string(),
               kMaxTokens, vocabulary_size);
  }
  VocabularyWriter(folder, recipe, vocabulary_size, metadata, reporter).write();
}

void set_gguf_templates(const TemplateSet& templates, GgufMetadata& metadata) {
  std::erase_if(metadata,
                [](const auto& entry) { return entry.first.starts_with(keys::kTemplate); });
  std::vector<std::string> names;
  for (const auto& [name, text] : templates) {
    if (name.empty() || text.empty()) continue;
    if (name == "default") {
      metadata[keys::kTemplate] = GgufValue::text(text);
      continue;
    }
    names.push_back(as_key(name));
    const std::string key = std::string(keys::kNamedTemplate) + names.back();
    if (!metadata.emplace(key, GgufValue::text(text)).second) {
      fail_input("two chat templates would have the name '{}' in GGUF; rename '{}'", names.back(),
                 name);
    }
  }
  if (!names.empty()) metadata[keys::kTemplateNames] = GgufValue::array(std::move(names));
}

}  // namespace graft
