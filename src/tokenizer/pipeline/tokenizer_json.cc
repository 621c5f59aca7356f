#include "tokenizer/pipeline/tokenizer_json.h"

#include <array>
#include <string>
#include <utility>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxSteps = 32;
constexpr std::size_t kMaxUnusedIds = 65536;
constexpr std::size_t kMaxInsertedBytes = 256;
constexpr std::size_t kMaxTemplateIds = 256;

// To the Punctuation pre-tokenizer, ASCII's symbols are punctuation too.
constexpr std::string_view kPunctuation = R"([\p{P}$+<=>^`|~])";

bool has(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && !found->is_null();
}

template <class T>
T value_or(const Json& object, const char* key, T fallback) {
  return has(object, key) ? object.at(key).get<T>() : std::move(fallback);
}

const Json::array_t& elements(const Json& array) { return array.get_ref<const Json::array_t&>(); }

const std::string& text_of(const Json& string) { return string.get_ref<const std::string&>(); }

const std::string& type_of(const Json& step) { return text_of(step.at("type")); }

[[noreturn]] void refuse_type(const Json& step, std::string_view supported) {
  fail_input("the type '{}' is not supported; these are: {}", type_of(step), supported);
}

TokenId read_id(const Json& id, std::size_t bound) {
  if (!id.is_number_unsigned() || id.get<std::size_t>() >= bound) {
    fail_input("an id must be a whole number below {}, but is {:.40}", bound, dump_json(id));
  }
  return id.get<TokenId>();
}

const std::string& inserted_text(const Json& step, const char* key) {
  const std::string& text = text_of(step.at(key));
  if (text.size() > kMaxInsertedBytes) {
    fail_input("'{}' is longer than the limit of {} bytes", key, kMaxInsertedBytes);
  }
  return text;
}

const std::string& one_character(const Json& step, const char* key) {
  const std::string& text = text_of(step.at(key));
  if (text.empty() || utf8::character_at(text, 0).size != text.size()) {
    fail_input("'{}' must be one character", key);
  }
  return text;
}

// The steps of a section, with each Sequence (whose members are under `key`) opened up.
void flatten(const Json& step, const char* key, std::vector<const Json*>& steps) {
  if (type_of(step) == "Sequence") {
    for (const Json& member : elements(step.at(key))) flatten(member, key, steps);
    return;
  }
  if (steps.size() == kMaxSteps) fail_input("more steps than the limit of {}", kMaxSteps);
  steps.push_back(&step);
}

std::vector<const Json*> steps_of(const Json& section, const char* key) {
  std::vector<const Json*> steps;
  flatten(section, key, steps);
  return steps;
}

Regex read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  if (has(pattern, "Regex")) return Regex(text_of(pattern.at("Regex")));
  return Regex::literal(text_of(pattern.at("String")));
}

void read_added_tokens(const Json& section, TokenizerSpec& spec) {
  for (const Json& token : elements(section)) {
    spec.added_tokens.push_back(parse_added_token(token, false));
  }
}

void read_normalizer(const Json& section, TokenizerSpec& spec) {
  for (const Json* step : steps_of(section, "normalizers")) {
    const std::string& type = type_of(*step);
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      spec.normalizer.emplace_back(UnicodeForm{type.back() == 'C', type[2] == 'K'});
    } else if (type == "Prepend") {
      spec.normalizer.emplace_back(Prepend{inserted_text(*step, "prepend")});
    } else if (type == "Replace") {
      spec.normalizer.emplace_back(Replace{read_pattern(*step), inserted_text(*step, "content")});
    } else {
      refuse_type(*step, "NFC, NFD, NFKC, NFKD, Prepend, Replace, Sequence");
    }
  }
}

Split::Behavior read_behavior(const Json& step) {
  using enum Split::Behavior;
  const std::string& name = text_of(step.at("behavior"));
  if (name == "Isolated") return Isolated;
  if (name == "Removed") return Removed;
  if (name == "MergedWithPrevious") return MergedWithPrevious;
  if (name == "MergedWithNext") return MergedWithNext;
  if (name == "Contiguous") return Contiguous;
  fail_input("the behavior '{}' is not supported", name);
}

std::string read_prepend_scheme(const Json& metaspace) {
  if (!value_or(metaspace, "add_prefix_space", true)) return "never";
  auto scheme = value_or<std::string>(metaspace, "prepend_scheme", "always");
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    fail_input("the prepend_scheme '{}' is not supported", scheme);
  }
  return scheme;
}

void read_metaspace(const Json& step, std::vector<PreTokenizerStep>& steps) {
  const std::string& mark = one_character(step, "replacement");
  const std::string scheme = read_prepend_scheme(step);
  steps.emplace_back(ReplaceSpaces{mark});
  if (scheme != "never") steps.emplace_back(EnsurePrefix{mark, scheme == "first"});
  if (value_or(step, "split", true)) {
    steps.emplace_back(Split{Regex::literal(mark), Split::Behavior::MergedWithNext});
  }
}

void read_byte_level(const Json& step, std::vector<PreTokenizerStep>& steps) {
  if (step.at("add_prefix_space").get<bool>()) steps.emplace_back(EnsurePrefix{" "});
  if (value_or(step, "use_regex", true)) steps.emplace_back(Split{Regex(kByteLevelWords)});
  steps.emplace_back(SpellBytes{});
}

void read_pre_tokenizer(const Json& section, TokenizerSpec& spec) {
  std::vector<PreTokenizerStep>& steps = spec.pre_tokenizer;
  int byte_levels = 0;
  int metaspaces = 0;
  for (const Json* step : steps_of(section, "pretokenizers")) {
    const std::string& type = type_of(*step);
    if (type == "Split") {
      steps.emplace_back(
          Split{read_pattern(*step), read_behavior(*step), value_or(*step, "invert", false)});
    } else if (type == "Digits") {
      const bool individual = step->at("individual_digits").get<bool>();
      steps.emplace_back(Split{Regex(individual ? R"(\p{N})" : R"(\p{N}+)")});
    } else if (type == "Punctuation") {
      steps.emplace_back(Split{Regex(kPunctuation), read_behavior(*step)});
    } else if (type == "ByteLevel") {
      read_byte_level(*step, steps);
      ++byte_levels;
    } else if (type == "Metaspace") {
      read_metaspace(*step, steps);
      ++metaspaces;
    } else {
      refuse_type(*step, "ByteLevel, Digits, Metaspace, Punctuation, Split, Sequence");
    }
    // Each of the two lengthens the text, so repeating them would grow it without bound.
    if (byte_levels > 1 || metaspaces > 1) fail_input("a second {} is not supported", type);
  }
}

std::vector<std::string> read_vocabulary(const Json& vocabulary) {
  std::vector<std::string> tokens;
  tokens.reserve(vocabulary.size());
  for (const auto& [token, value] : vocabulary.get_ref<const Json::object_t&>()) {
    const std::size_t id = read_id(value, vocabulary.size() + kMaxUnusedIds);
    if (token.empty()) fail_input("the token with the id {} is empty", id);
    if (id >= tokens.size()) tokens.resize(id + 1);
    if (!tokens[id].empty()) fail_input("'{}' and '{}' share the id {}", tokens[id], token, id);
    tokens[id] = token;
  }
  return tokens;
}

std::pair<std::string, std::string> read_merge(const Json& merge) {
  if (merge.is_array() && merge.size() == 2) return {text_of(merge[0]), text_of(merge[1])};
  if (merge.is_string()) {
    const std::string& text = text_of(merge);
    const std::size_t space = text.find(' ');
    if (space != std::string::npos && space == text.rfind(' ')) {
      return {text.substr(0, space), text.substr(space + 1)};
    }
  }
  fail_input("the merge {:.80} is not two tokens", dump_json(merge));
}

void read_model(const Json& model, TokenizerSpec& spec) {
  // Early files name no type, and only BPE has merges.
  if (has(model, "type") && type_of(model) != "BPE") refuse_type(model, "BPE");
  if (!has(model, "merges")) fail_input("there are no merges; only BPE is supported");
  if (value_or(model, "dropout", 0.0) != 0) fail_input("dropout is not supported; set it to null");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!value_or<std::string>(model, affix, "").empty()) fail_input("{} is not supported", affix);
  }
  BpeSpec& bpe = spec.model;
  bpe.tokens = read_vocabulary(model.at("vocab"));
  bpe.merges.reserve(model.at("merges").size());
  for (const Json& merge : elements(model.at("merges"))) {
    if (merge.is_string() && text_of(merge).starts_with("#version")) continue;
    bpe.merges.push_back(read_merge(merge));
  }
  if (has(model, "unk_token")) bpe.unknown = text_of(model.at("unk_token"));
  bpe.fuse_unknown = value_or(model, "fuse_unk", false);
  bpe.byte_fallback = value_or(model, "byte_fallback", false);
  bpe.ignore_merges = value_or(model, "ignore_merges", false);
}

void read_template(const Json& step, TokenizerSpec& spec) {
  int texts = 0;
  for (const Json& piece : elements(step.at("single"))) {
    if (has(piece, "Sequence")) {
      texts += text_of(piece.at("Sequence").at("id")) == "A" ? 1 : 2;
      continue;
    }
    const Json& token = step.at("special_tokens").at(text_of(piece.at("SpecialToken").at("id")));
    for (const Json& id : elements(token.at("ids"))) {
      (texts == 0 ? spec.prefix : spec.suffix).push_back(read_id(id, INT32_MAX));
    }
    if (spec.prefix.size() + spec.suffix.size() > kMaxTemplateIds) {
      fail_input("the template adds more tokens than the limit of {}", kMaxTemplateIds);
    }
  }
  if (texts != 1) fail_input("the template 'single' must hold $A once, and no $B");
}

void read_post_processor(const Json& section, TokenizerSpec& spec) {
  int templates = 0;
  for (const Json* step : steps_of(section, "processors")) {
    if (type_of(*step) == "TemplateProcessing") {
      if (++templates > 1) fail_input("a second TemplateProcessing is not supported");
      read_template(*step, spec);
    } else if (type_of(*step) != "ByteLevel") {  // Which only trims offsets.
      refuse_type(*step, "ByteLevel, TemplateProcessing, Sequence");
    }
  }
}

// Returns the step's place in the one order that DecoderSpec can express.
int read_decoder_step(const Json& step, DecoderSpec& decoder) {
  const std::string& type = type_of(step);
  if (type == "Replace") {
    decoder.pattern = value_or<std::string>(step.at("pattern"), "String", "");
    if (decoder.pattern.empty()) fail_input("Replace is supported only with a String pattern");
    decoder.replacement = inserted_text(step, "content");
    return 1;
  }
  if (type == "Metaspace") {
    decoder.pattern = one_character(step, "replacement");
    decoder.replacement = " ";
    decoder.erase_in_first = read_prepend_scheme(step) != "never";
    return 1;
  }
  if (type == "ByteLevel" || type == "ByteFallback") {
    using enum DecoderSpec::Bytes;
    decoder.bytes = type == "ByteLevel" ? Alphabet : Fallback;
    return 2;
  }
  if (type == "Fuse") return 3;
  if (type == "Strip") {
    if (step.at("stop") != 0) fail_input("Strip is supported only at the start of a text");
    decoder.strip = one_character(step, "content");
    decoder.strip_count = step.at("start").get<std::size_t>();
    return 4;
  }
  refuse_type(step, "ByteFallback, ByteLevel, Fuse, Metaspace, Replace, Strip, Sequence");
}

void read_decoder(const Json& section, TokenizerSpec& spec) {
  spec.decoder.separator.clear();
  int last_place = 0;
  bool is_fused = false;
  for (const Json* step : steps_of(section, "decoders")) {
    const std::string& type = type_of(*step);
    const int place = read_decoder_step(*step, spec.decoder);
    if (place <= last_place || (type == "Strip" && !is_fused)) {
      fail_input(
          "{} is not supported in this place; the order is Replace or Metaspace, ByteFallback or "
          "ByteLevel, Fuse, Strip",
          type);
    }
    last_place = place;
    is_fused |= type == "Fuse" || type == "ByteLevel";
  }
}

}  // namespace

std::vector<const Json*> steps_in(const Json& root, const char* section) {
  if (!has(root, section)) return {};
  const bool is_normalizer = std::string_view(section) == "normalizer";
  return steps_of(root.at(section), is_normalizer ? "normalizers" : "pretokenizers");
}

AddedToken parse_added_token(const Json& token, bool special_by_default) {
  const bool special = value_or(token, "special", special_by_default);
  return {.text = text_of(token.at("content")),
          .special = special,
          .normalized = value_or(token, "normalized", !special),
          .single_word = value_or(token, "single_word", false),
          .lstrip = value_or(token, "lstrip", false),
          .rstrip = value_or(token, "rstrip", false)};
}

TokenizerSpec parse_tokenizer_json(std::string_view json, std::string_view source) {
  return read_tokenizer_json(parse_json(json, source), source);
}

TokenizerSpec read_tokenizer_json(const Json& root, std::string_view source) {
  using Reader = void (*)(const Json&, TokenizerSpec&);
  // "truncation" and "padding" are one call's settings, which transformers too sets afresh.
  constexpr std::array<std::pair<const char*, Reader>, 6> kSections = {{
      {"model", read_model},
      {"added_tokens", read_added_tokens},
      {"normalizer", read_normalizer},
      {"pre_tokenizer", read_pre_tokenizer},
      {"post_processor", read_post_processor},
      {"decoder", read_decoder},
  }};
  if (!has(root, "model")) fail_input("{}: not a tokenizer: it has no \"model\"", source);
  TokenizerSpec spec;
  spec.decoder.separator = " ";  // What `tokenizers` does without a decoder.
  for (const auto& [name, read] : kSections) {
    try {
      if (has(root, name)) read(root.at(name), spec);
    } catch (const InputError& error) {
      fail_input("{}: {}: {}", source, name, error.what());
    } catch (const Json::exception& error) {
      const std::string_view cause = error.what();
      fail_input("{}: {} is malformed: {}", source, name, cause.substr(cause.find("] ") + 2));
    }
  }
  return spec;
}

}  // namespace graft
