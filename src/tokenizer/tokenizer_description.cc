#include "tokenizer/tokenizer_description.h"

#include <bitset>
#include <set>
#include <utility>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/pieces.h"
#include "tokenizer/pipeline/tokenizer_json.h"

namespace graft {
namespace {

using SpacePrefix = TokenizerDescription::SpacePrefix;

Json sequence_of(const char* key, Json steps) {
  if (steps.size() < 2) return steps.empty() ? Json() : steps[0];
  return {{"type", "Sequence"}, {key, std::move(steps)}};
}

Json replace(const char* kind, std::string_view pattern, std::string_view content) {
  return {{"type", "Replace"}, {"pattern", {{kind, pattern}}}, {"content", content}};
}

Json byte_level() {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", false},
          {"trim_offsets", false},
          {"use_regex", false}};
}

bool uses_metaspace(const TokenizerDescription& description) {
  return description.space_prefix == SpacePrefix::UnlessPresent ||
         description.space_prefix == SpacePrefix::FirstUnlessPresent;
}

Json normalizer(const TokenizerDescription& description) {
  Json steps = Json::array();
  if (description.composes) steps.push_back({{"type", "NFC"}});
  if (description.trims_spaces) {
    steps.push_back(replace("Regex", R"(\A +| +\z)", ""));
    steps.push_back(replace("Regex", " {2,}", " "));
  }
  if (description.space_prefix == SpacePrefix::Always) {
    steps.push_back({{"type", "Prepend"}, {"prepend", kSpaceMark}});
  }
  if (!description.is_byte_level && !uses_metaspace(description)) {
    steps.push_back(replace("String", " ", kSpaceMark));
  }
  return sequence_of("normalizers", std::move(steps));
}

Json pre_tokenizer(const TokenizerDescription& description) {
  Json steps = Json::array();
  if (uses_metaspace(description)) {
    const bool is_first = description.space_prefix == SpacePrefix::FirstUnlessPresent;
    steps.push_back({{"type", "Metaspace"},
                     {"replacement", kSpaceMark},
                     {"prepend_scheme", is_first ? "first" : "always"},
                     {"split", false}});
  }
  for (const std::string& cut : description.cuts) {
    steps.push_back({{"type", "Split"},
                     {"pattern", {{"Regex", cut}}},
                     {"behavior", "Isolated"},
                     {"invert", false}});
  }
  if (description.is_byte_level) steps.push_back(byte_level());
  return sequence_of("pretokenizers", std::move(steps));
}

Json post_processor(const TokenizerDescription& description) {
  Json tokens = Json::object();
  const auto append = [&](const char* name, int type, Json& parts) {
    const auto append_tokens = [&](const std::vector<TokenId>& ids) {
      for (const TokenId id : ids) {
        const std::string& text = description.model.tokens.at(id);
        tokens[text] = {
            {"id", text}, {"ids", {static_cast<std::uint32_t>(id)}}, {"tokens", {text}}};
        parts.push_back({{"SpecialToken", {{"id", text}, {"type_id", type}}}});
      }
    };
    append_tokens(description.prefix);
    parts.push_back({{"Sequence", {{"id", name}, {"type_id", type}}}});
    append_tokens(description.suffix);
  };
  Json single = Json::array();
  append("A", 0, single);
  Json pair = single;
  append("B", 1, pair);
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", tokens}};
}

Json decoder(const TokenizerDescription& description) {
  if (description.is_byte_level) return byte_level();
  Json steps = Json::array({replace("String", kSpaceMark, " ")});
  if (description.model.byte_fallback) steps.push_back({{"type", "ByteFallback"}});
  steps.push_back({{"type", "Fuse"}});
  if (description.space_prefix != SpacePrefix::Never) {
    steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return sequence_of("decoders", std::move(steps));
}

// A whole tokenizer.json but for its tokens and merges.
Json pipeline(const TokenizerDescription& description) {
  const BpeSpec& model = description.model;
  return {{"version", "1.0"},
          {"truncation", nullptr},
          {"padding", nullptr},
          {"added_tokens", Json::array()},
          {"normalizer", normalizer(description)},
          {"pre_tokenizer", pre_tokenizer(description)},
          {"post_processor", post_processor(description)},
          {"decoder", decoder(description)},
          {"model",
           {{"type", "BPE"},
            {"unk_token", model.unknown ? Json(*model.unknown) : Json()},
            {"fuse_unk", model.fuse_unknown},
            {"byte_fallback", model.byte_fallback},
            {"ignore_merges", model.ignore_merges},
            {"vocab", Json::object()},
            {"merges", Json::array()}}}};
}

// Added tokens at the end stay out of the model's own vocabulary, as in the files that models come
// with, unless the model refers to them.
std::size_t model_size(const TokenizerDescription& description) {
  const BpeSpec& model = description.model;
  std::size_t size = model.tokens.size();
  std::set<std::string_view> last;
  std::bitset<256> first_bytes;
  while (size > 0 && description.added_tokens.contains(static_cast<TokenId>(size - 1))) {
    last.insert(model.tokens[--size]);
    first_bytes.set(model.tokens[size][0] & 0xFF);
  }
  bool is_used = model.unknown && last.contains(*model.unknown);
  for (const auto& [left, right] : model.merges) {
    if (is_used) break;
    if (!first_bytes[left[0] & 0xFF] && !first_bytes[right[0] & 0xFF]) continue;
    is_used = last.contains(left) || last.contains(right) || last.contains(left + right);
  }
  return is_used ? model.tokens.size() : size;
}

}  // namespace

Tokenizer make_tokenizer(TokenizerDescription description, std::string_view source) {
  TokenizerSpec spec = read_tokenizer_json(pipeline(description), source);
  description.model.tokens.resize(model_size(description));
  spec.model = std::move(description.model);
  for (const auto& [id, token] : description.added_tokens) spec.added_tokens.push_back(token);
  Tokenizer tokenizer(std::move(spec), source);
  for (const auto& [id, token] : description.added_tokens) {
    if (const TokenId other = tokenizer.find(token.text).value_or(id); other != id) {
      fail_input("{}: the token '{:.80}' has two ids, {} and {}", source, token.text, other, id);
    }
  }
  return tokenizer;
}

std::string write_tokenizer_json(const TokenizerDescription& description, std::string_view source) {
  make_tokenizer(description, source);
  Json root = pipeline(description);
  for (const auto& [id, token] : description.added_tokens) {
    root["added_tokens"].push_back({{"id", id},
                                    {"content", token.text},
                                    {"single_word", token.single_word},
                                    {"lstrip", token.lstrip},
                                    {"rstrip", token.rstrip},
                                    {"normalized", token.normalized},
                                    {"special", token.special}});
  }
  // The tokens are known to differ, so the object's search for each new key is left out.
  auto& vocabulary = root["model"]["vocab"].get_ref<Json::object_t&>();
  const std::size_t size = model_size(description);
  vocabulary.reserve(size);
  for (std::size_t id = 0; id < size; ++id) {
    vocabulary.emplace_back(description.model.tokens[id], id);
  }
  Json& merges = root["model"]["merges"];
  for (const auto& [left, right] : description.model.merges) {
    merges.push_back(Json::array({left, right}));
  }
  return dump_json(root) + "\n";
}

}  // namespace graft
