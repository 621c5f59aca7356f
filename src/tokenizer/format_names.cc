#include "tokenizer/format_names.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "tokenizer/pipeline/pre_tokenizer.h"

namespace graft {
namespace {

// The letters that have a case, as DeepSeek V2's tokenizer lists them, and its punctuation.
constexpr const char* kCasedWord =
    "\\s?[A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA\u01BC-\u01BF\u01C4-\u0293\u0295-"
    "\u02AF\u0370-\u0373\u0376\u0377\u037B-\u037D\u037F\u0386\u0388-\u038A\u038C\u038E-\u03A1"
    "\u03A3-\u03F5\u03F7-\u0481\u048A-\u052F\u0531-\u0556\u10A0-\u10C5\u13A0-\u13F5\u13F8-"
    "\u13FD\u1C90-\u1CBA\u1CBD-\u1CBF\u1D00-\u1D2B\u1D6B-\u1D77\u1D79-\u1D9A\u1E00-\u1F15\u1F18"
    "-\u1F1D\u1F20-\u1F45\u1F48-\u1F4D\u1F50-\u1F57\u1F59\u1F5B\u1F5D\u1F5F-\u1F7D\u1F80-\u1FB4"
    "\u1FB6-\u1FBC\u1FBE\u1FC2-\u1FC4\u1FC6-\u1FCC\u1FD0-\u1FD3\u1FD6-\u1FDB\u1FE0-\u1FEC\u1FF2"
    "-\u1FF4\u1FF6-\u1FFC\u2102\u2107\u210A-\u2113\u2115\u2119-\u211D\u2124\u2126\u2128\u212A-"
    "\u212D\u212F-\u2134\u2139\u213C-\u213F\u2145-\u2149\u214E\u2183\u2184\u2C00-\u2C7B\u2C7E-"
    "\u2CE4\u2CEB-\u2CEE\u2CF2\u2CF3\uA640-\uA66D\uA680-\uA69B\uA722-\uA76F\uA771-\uA787\uA78B-"
    "\uA78E\uAB70-\uABBF\uFB00-\uFB06\uFB13-\uFB17\uFF21-\uFF3A\uFF41-\uFF5A\U00010400-"
    "\U0001044F\U000104B0-\U000104D3\U000104D8-\U000104FB\U00010C80-\U00010CB2\U00010CC0-"
    "\U00010CF2\U000118A0-\U000118DF\U0001E900-\U0001E943]+";
constexpr const char* kListedPunctuation =
    "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+";

std::vector<NamedPreTokenizer> make_pre_tokenizers() {
  const std::string words(kByteLevelWords);
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string symbols = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  const std::string three_digits = endings + "|" + lead + R"(\p{L}+|\p{N}{1,3})" + symbols;
  const std::string one_digit = endings + "|" + lead + R"(\p{L}+|\p{N})" + symbols;
  const std::string with_marks =
      endings + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces;
  const auto by_case = [&](const std::string& ending, const std::string& digits) {
    const std::string upper = lead + R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return upper + "*" + lower + "+" + ending + "|" + upper + "+" + lower + "*" + ending + "|" +
           digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces;
  };
  const std::string cased_one_digit = by_case("", R"(\p{N})");
  const std::string cased_three_digits = by_case(endings + "?", R"(\p{N}{1,3})");
  const std::string with_punctuation =
      R"re([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|)re"
      R"([^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)" +
      spaces;
  const std::string east_asian = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
  const std::string digit = R"(\p{N})";
  return {
      {.name = "gpt-2", .cuts = {words}},
      {.name = "phi-2", .cuts = {words}},
      {.name = "mpt", .cuts = {words}, .composes = true},
      {.name = "olmo", .cuts = {words}, .composes = true},
      {.name = "smollm", .cuts = {digit, words}},
      {.name = "starcoder", .cuts = {digit, words}},
      {.name = "refact", .cuts = {digit, words}},
      {.name = "command-r", .cuts = {digit, words}, .composes = true},
      {.name = "llama-bpe", .cuts = {three_digits}, .ignores_merges = true, .adds_begin = true},
      {.name = "llama3", .cuts = {three_digits}, .ignores_merges = true, .adds_begin = true},
      {.name = "llama-v3", .cuts = {three_digits}, .ignores_merges = true, .adds_begin = true},
      {.name = "glm4", .cuts = {three_digits}, .ignores_merges = true},
      // The converter's name for Llama 3's tokenizer without its begin token, as SmolLM3 has it.
      {.name = "smaug-bpe", .cuts = {three_digits}, .ignores_merges = true, .is_written = false},
      {.name = "dbrx", .cuts = {three_digits}},
      {.name = "chatglm-bpe", .cuts = {three_digits}},
      {.name = "qwen2", .cuts = {one_digit}, .composes = true},
      {.name = "deepseek-r1-qwen", .cuts = {one_digit}, .composes = true},
      {.name = "stablelm2", .cuts = {one_digit}},
      {.name = "qwen35", .cuts = {with_marks}, .composes = true},
      {.name = "tekken", .cuts = {cased_one_digit}, .ignores_merges = true, .adds_begin = true},
      {.name = "pixtral", .cuts = {cased_one_digit}, .ignores_merges = true, .adds_begin = true},
      {.name = "gpt-4o", .cuts = {cased_three_digits}},
      {.name = "llama4", .cuts = {cased_three_digits}},
      {.name = "minimax-m2", .cuts = {cased_three_digits}, .composes = true},
      {.name = "deepseek-v3",
       .cuts = {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+", with_punctuation}},
      {.name = "deepseek-coder",
       .cuts = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", east_asian, digit}},
      {.name = "deepseek-llm",
       .cuts = {"[\r\n]", kCasedWord, kListedPunctuation, R"(\s+$)", east_asian, digit}},
      {.name = "gemma4", .adds_begin = true, .is_byte_level = false},
      // The converter's name for Gemma's vocabulary in a folder without a tokenizer.model.
      {.name = "granite-embed-multi-311m", .adds_begin = true, .is_byte_level = false},
  };
}

std::optional<TokenId> find_added(const TokenizerDescription& description, std::string_view text) {
  for (const auto& [id, token] : description.added_tokens) {
    if (token.text == text) return id;
  }
  return std::nullopt;
}

// Empty where transformers goes by the folder's own word.
std::string_view class_of_model(std::string_view model_type) {
  if (model_type.starts_with("qwen3_5") || model_type.starts_with("qwen4"))
    return "Qwen3_5Tokenizer";
  if (model_type.starts_with("qwen")) return "Qwen2Tokenizer";
  if (model_type == "gpt2") return "GPT2Tokenizer";
  if (model_type.starts_with("gemma") && !model_type.starts_with("gemma4")) return "GemmaTokenizer";
  constexpr auto kGeneric =
      std::to_array<std::string_view>({"mistral", "mixtral", "phi3", "glm4", "glm4_moe",
                                       "minimax_m2", "deepseek_v2", "deepseek_v3"});
  return std::ranges::find(kGeneric, model_type) != kGeneric.end() ? "TokenizersBackend" : "";
}

}  // namespace

std::string_view name_of(VocabularyKind kind) {
  constexpr std::array<std::string_view, 3> kNames = {"gpt2", "llama", "gemma4"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::span<const NamedPreTokenizer> named_pre_tokenizers() {
  static const std::vector<NamedPreTokenizer> kAll = make_pre_tokenizers();
  return kAll;
}

bool is_end_token_text(std::string_view text) {
  constexpr auto kTexts = std::to_array<std::string_view>(
      {// Ends of texts and of turns.
       "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
       "<|end|>", "<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>", "<EOT>",
       "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~[",
       // Hand-overs to a tool.
       "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>",
       // What follows a filled-in middle.
       "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
       "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>"});
  return std::ranges::find(kTexts, text) != kTexts.end();
}

bool is_stripped_by_name(std::string_view model_name) {
  const std::string lower = lower_case(model_name);
  return lower.find("phi-3") != std::string::npos || lower.find("phi3") != std::string::npos;
}

bool lacks_space_prefix(std::string_view architecture) { return architecture.starts_with("gemma"); }

bool is_printed_marker(VocabularyKind kind, std::string_view text) {
  return kind == VocabularyKind::PiecesWithMerges &&
         (text.starts_with("<|") || text.ends_with("|>"));
}

bool has_several_messages_a_turn(const TokenizerDescription& description) {
  return (find_added(description, "<|call|>") || find_added(description, "<|calls|>")) &&
         (find_added(description, "<|return|>") || find_added(description, "<|flush|>"));
}

void restore_lost_settings(VocabularyKind kind, TokenizerDescription& description) {
  // Phi-3's vocabulary, which has `rstrip`, is known by its spare tokens.
  if (kind == VocabularyKind::Pieces && find_added(description, "<|placeholder1|>")) {
    for (auto& [id, token] : description.added_tokens) {
      token.rstrip = token.text != "<unk>" && token.text != "<s>" && token.text != "<|endoftext|>";
    }
  }
  // GLM-4 begins with two tokens, of which the converter keeps the first.
  if (!description.prefix.empty() && description.prefix[0] == find_added(description, "[gMASK]")) {
    if (const auto second = find_added(description, "<sop>")) description.prefix.push_back(*second);
  }
}

TokenizerClass tokenizer_class(std::string_view model_type, std::string_view declared) {
  using enum TokenizerClass::Pipeline;
  if (declared.ends_with("Fast")) declared.remove_suffix(4);
  const std::string_view usual = class_of_model(model_type);
  const bool overrules = usual == "TokenizersBackend" || model_type == "qwen2" ||
                         model_type.starts_with("qwen3_5") || model_type == "qwen4_exp";
  const std::string_view name = overrules || declared.empty() ? usual : declared;
  const std::string end = "<|endoftext|>";
  if (name == "GPT2Tokenizer") {
    return {ByteLevel, {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}}};
  }
  if (name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer") {
    return {ByteLevel, {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}}, true};
  }
  if (name == "LlamaTokenizer") {
    return {PiecesWithPrefix,
            {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}}};
  }
  if (name == "GemmaTokenizer") {
    return {PiecesWithoutPrefix,
            {{"bos_token", "<bos>"},
             {"eos_token", "<eos>"},
             {"unk_token", "<unk>"},
             {"pad_token", "<pad>"},
             {"mask_token", "<mask>"}}};
  }
  return {};
}

}  // namespace graft
