#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/pipeline/spec.h"
#include "tokenizer/pipeline/tokenizer_json.h"

namespace graft {
namespace {

void check_utf8(std::string_view text) {
  const std::size_t valid = utf8::valid_prefix(text);
  if (valid < text.size()) {
    fail_input("the text is not UTF-8 at byte {}; convert it to UTF-8", valid);
  }
}

bool overlaps(std::span<const TextRange> sorted, TextRange range) {
  auto next = std::partition_point(sorted.begin(), sorted.end(),
                                   [&](TextRange other) { return other.end <= range.begin; });
  while (next != sorted.end() && next->begin == next->end) ++next;
  return next != sorted.end() && next->begin < range.end;
}

// Calls `on_token(id)` for each added token and `on_text(text, offset)` for what lies between.
template <class OnText, class OnToken>
void cut_out(const AddedTokenFinder& finder, std::string_view text,
             const AddedTokenFinder::SpecialFilter& accept, const OnText& on_text,
             const OnToken& on_token) {
  std::size_t done = 0;
  for (const auto& [id, range] : finder.find(text, accept)) {
    if (done < range.begin) on_text(text.substr(done, range.begin - done), done);
    on_token(id);
    done = range.end;
  }
  if (done < text.size()) on_text(text.substr(done), done);
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(TokenizerSpec spec)
      : normalizer(std::move(spec.normalizer)),
        pre_tokenizer(std::move(spec.pre_tokenizer)),
        model(std::move(spec.model)),
        prefix(std::move(spec.prefix)),
        suffix(std::move(spec.suffix)),
        decoder(std::move(spec.decoder)),
        size(model.vocabulary().size()) {
    for (const PreTokenizerStep& step : pre_tokenizer) {
      const auto* mark = std::get_if<EnsurePrefix>(&step);
      marks_start |= mark != nullptr && mark->first_only;
    }
    number_added_tokens(spec.added_tokens);
    build_finders();
    for (const auto* ids : {&prefix, &suffix}) {
      for (const TokenId id : *ids) {
        if (id < 0 || id >= size) {
          fail_input("the post-processor adds the id {}, which is not in the vocabulary", id);
        }
      }
    }
  }

  void number_added_tokens(const std::vector<AddedToken>& tokens) {
    const Vocabulary& vocabulary = model.vocabulary();
    TokenId next = vocabulary.count();
    for (const AddedToken& token : tokens) {
      if (token.text.empty()) continue;
      TokenId id = find(token.text);
      if (id == kNoToken) {
        id = next++;
        if (!vocabulary.token(id).empty()) {
          fail_input("the added token '{}' would take the id {} of '{}': the vocabulary has gaps",
                     token.text, id, vocabulary.token(id));
        }
      }
      added_ids[token.text] = id;
      added[id] = {token, token.text};
      size = std::max(size, id + 1);
    }
  }

  void build_finders() {
    std::vector<AddedTokenFinder::Entry> raw;
    std::vector<AddedTokenFinder::Entry> normalized;
    RegexScratch scratch;
    for (auto& [id, entry] : added) {
      AddedToken token = entry.token;
      if (token.normalized)
        entry.spelling = token.text = normalize(normalizer, token.text, scratch);
      (entry.token.normalized ? normalized : raw).push_back({std::move(token), id});
    }
    raw_finder = AddedTokenFinder(std::move(raw));
    normalized_finder = AddedTokenFinder(std::move(normalized));
  }

  TokenId find(std::string_view token) const {
    const auto found = added_ids.find(token);
    return found != added_ids.end() ? found->second : model.vocabulary().find(token);
  }

  // Cuts out the added tokens, and gives the normalized rest to `on_text(text, is_first)`.
  // `accept`, unless empty, sees each special token's place in `text`.
  template <class OnText, class OnToken>
  void segment(std::string_view text, const AddedTokenFinder::SpecialFilter& accept,
               RegexScratch& scratch, const OnText& on_text, const OnToken& on_token) const {
    const auto accept_raw = [&](TextRange range) { return !accept || accept(range); };
    const auto on_raw_text = [&](std::string_view raw, std::size_t offset) {
      EditHistory history;
      const bool tracks =
          (accept && normalized_finder.has_special()) || (offset == 0 && marks_start);
      const std::string normal = normalize(normalizer, raw, scratch, tracks ? &history : nullptr);
      const auto accept_normal = [&](TextRange range) {
        range = original_range(history, range);
        return accept_raw({offset + range.begin, offset + range.end});
      };
      const auto on_normal_text = [&](std::string_view piece, std::size_t inner) {
        // Nothing is first in a text whose start the normalizer has removed.
        on_text(piece, offset == 0 && inner == 0 && original_range(history, {0, 1}).begin == 0);
      };
      cut_out(normalized_finder, normal, std::cref(accept_normal), on_normal_text, on_token);
    };
    cut_out(raw_finder, text, std::cref(accept_raw), on_raw_text, on_token);
  }

  void decode(TokenId id, bool skip_special, DecoderState& state, std::string& text) const {
    std::string_view token = model.vocabulary().token(id);
    if (const auto found = added.find(id); found != added.end()) {
      if (skip_special && found->second.token.special) return;
      token = found->second.spelling;
    }
    if (!token.empty()) decode_token(decoder, token, state, text);
  }

  struct Added {
    AddedToken token;
    /// The token's text, normalized if it is looked for that way.
    std::string spelling;
  };

  std::vector<NormalizerStep> normalizer;
  std::vector<PreTokenizerStep> pre_tokenizer;
  Bpe model;
  std::vector<TokenId> prefix;
  std::vector<TokenId> suffix;
  DecoderSpec decoder;
  TokenId size;
  /// The pre-tokenizer puts something before the first piece only.
  bool marks_start = false;
  std::map<TokenId, Added> added;
  std::map<std::string, TokenId, std::less<>> added_ids;
  AddedTokenFinder raw_finder;
  AddedTokenFinder normalized_finder;
};

Tokenizer::Tokenizer(TokenizerSpec spec, std::string_view source) {
  try {
    parts_ = std::make_shared<const Parts>(std::move(spec));
  } catch (const InputError& error) {
    fail_input("{}: {}", source, error.what());
  }
}

Tokenizer Tokenizer::from_json(std::string_view json, std::string_view source) {
  return {parse_tokenizer_json(json, source), source};
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  check_utf8(text);
  std::vector<TokenId> ids;
  if (options.add_special_tokens) ids = parts_->prefix;
  RegexScratch regex_scratch;
  Bpe::Scratch bpe_scratch;
  PreTokenizer words(parts_->pre_tokenizer, regex_scratch,
                     [&](std::string_view word) { parts_->model.encode(word, bpe_scratch, ids); });
  AddedTokenFinder::SpecialFilter accept;
  if (!options.literal.empty()) {
    accept = [&](TextRange range) { return !overlaps(options.literal, range); };
  }
  parts_->segment(
      text, accept, regex_scratch,
      [&](std::string_view piece, bool is_first) { words.feed(piece, is_first); },
      [&](TokenId id) { ids.push_back(id); });
  if (options.add_special_tokens) {
    ids.insert(ids.end(), parts_->suffix.begin(), parts_->suffix.end());
  }
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special) const {
  DecoderState state;
  std::string text;
  for (const TokenId id : ids) parts_->decode(id, skip_special, state, text);
  finish_decoding(parts_->decoder, state, text);
  return text;
}

TokenId Tokenizer::size() const { return parts_->size; }

std::optional<TokenId> Tokenizer::find(std::string_view token) const {
  const TokenId id = parts_->find(token);
  return id == kNoToken ? std::nullopt : std::optional(id);
}

std::string_view Tokenizer::token(TokenId id) const {
  const auto found = parts_->added.find(id);
  if (found != parts_->added.end()) return found->second.token.text;
  return parts_->model.vocabulary().token(id);
}

std::string Tokenizer::token_bytes(TokenId id) const {
  const auto found = parts_->added.find(id);
  const std::string_view spelling =
      found != parts_->added.end() ? found->second.spelling : parts_->model.vocabulary().token(id);
  return spelling.empty() ? std::string() : decode_bytes(parts_->decoder, spelling);
}

bool Tokenizer::is_special(TokenId id) const {
  const auto found = parts_->added.find(id);
  return found != parts_->added.end() && found->second.token.special;
}

std::vector<TextRange> Tokenizer::find_special(std::string_view text) const {
  check_utf8(text);
  std::vector<TextRange> ranges;
  const auto note = [&](TextRange range) {
    ranges.push_back(range);
    return true;
  };
  RegexScratch scratch;
  parts_->segment(
      text, note, scratch, [](std::string_view /*text*/, bool /*is_first*/) {},
      [](TokenId /*id*/) {});
  std::ranges::sort(ranges, {}, &TextRange::begin);
  return ranges;
}

StreamDecoder::StreamDecoder(Tokenizer tokenizer, bool skip_special,
                             std::span<const TokenId> context)
    : tokenizer_(std::move(tokenizer)), skip_special_(skip_special) {
  for (const TokenId id : context) push(id);
  // The context's whole characters are not ours to give, even those still held back.
  const std::size_t whole = state_.held.size() - utf8::unfinished_suffix(state_.held);
  state_.held.erase(0, whole);
  state_.saw_text |= whole > 0;
}

std::string StreamDecoder::push(TokenId id) {
  std::string text;
  tokenizer_.parts_->decode(id, skip_special_, state_, text);
  return text;
}

std::string StreamDecoder::finish() {
  std::string text;
  finish_decoding(tokenizer_.parts_->decoder, state_, text);
  return text;
}

}  // namespace graft
