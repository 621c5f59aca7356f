#include "text/format_names.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "text/tokenizer/pre_tokenizer.h"

namespace graft {
namespace {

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
      {.name = "deepseek-v3",
       .cuts = {R"(\p{N}{1,3})", "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+", with_punctuation}},
      {.name = "deepseek-coder",
       .cuts = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)",
                "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+", digit}},
      {.name = "gemma4", .adds_begin = true, .is_byte_level = false},
      // The converter's name for Gemma's vocabulary in a folder without a tokenizer.model.
      {.name = "granite-embed-multi-311m", .adds_begin = true, .is_byte_level = false},
  };
}

// Empty where transformers goes by the folder's own word.
std::string_view class_of_model(std::string_view model_type) {
  if (model_type == "qwen2" || model_type == "qwen3") return "Qwen2Tokenizer";
  if (model_type == "gpt2") return "GPT2Tokenizer";
  if (model_type.starts_with("gemma") && !model_type.starts_with("gemma4")) return "GemmaTokenizer";
  const bool is_generic = model_type == "mistral" || model_type == "phi3" || model_type == "glm4";
  return is_generic ? "TokenizersBackend" : "";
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
  std::string lower(model_name);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(letter & 0xFF));
  return lower.find("phi-3") != std::string::npos || lower.find("phi3") != std::string::npos;
}

bool lacks_space_prefix(std::string_view architecture) { return architecture.starts_with("gemma"); }

TokenizerClass tokenizer_class(std::string_view model_type, std::string_view declared) {
  using enum TokenizerClass::Pipeline;
  if (declared.ends_with("Fast")) declared.remove_suffix(4);
  const std::string_view usual = class_of_model(model_type);
  const bool overrules = usual == "TokenizersBackend" || model_type == "qwen2";
  const std::string_view name = overrules || declared.empty() ? usual : declared;
  const std::string end = "<|endoftext|>";
  if (name == "GPT2Tokenizer") {
    return {ByteLevel, {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}}};
  }
  if (name == "Qwen2Tokenizer") {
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
