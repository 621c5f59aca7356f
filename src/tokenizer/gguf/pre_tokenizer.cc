#include "tokenizer/gguf/pre_tokenizer.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/pieces.h"
#include "tokenizer/pipeline/pre_tokenizer.h"
#include "tokenizer/pipeline/tokenizer_json.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

// Makes one spelling of the few that files have for the same expression.
std::string canonical(std::string pattern) {
  pattern = replace_all(replace_all(pattern, "\r", R"(\r)"), "\n", R"(\n)");
  return replace_all(pattern, "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])",
                     "(?i:'s|'t|'re|'ve|'m|'ll|'d)");
}

bool is_on(const Json& step, const char* key, bool fallback) {
  const Json* value = member(step, key);
  return value != nullptr ? *value == true : fallback;
}

bool has_pattern(const Json& step, std::string_view text) {
  const Json* literal = member(step.at("pattern"), "String");
  return literal != nullptr && literal->get<std::string>() == text;
}

// What happens to a text before its words are merged.
struct SplitRules {
  std::vector<std::string> cuts;
  bool is_byte_level = false;
  bool marks_spaces = false;
};

[[noreturn]] void refuse_step(const char* section, const Json& step) {
  fail_input("its {} has the step {:.300}", section, dump_json(step));
}

void read_split(const Json& step, SplitRules& pipeline) {
  // Gemma's, which finds nothing once the spaces are replaced.
  if (pipeline.marks_spaces && has_pattern(step, " ") && !is_on(step, "invert", false)) return;
  const Json* regex = member(step.at("pattern"), "Regex");
  if (regex == nullptr) refuse_step("pre_tokenizer", step);
  const std::string pattern = canonical(regex->get<std::string>());
  // Dropping what lies between the matches is the same where they cover every text.
  const bool covers = pattern.find(R"([^\s\p{L})") != std::string::npos;
  const bool keeps_matches = step.at("behavior") == "Removed" && is_on(step, "invert", false);
  if (step.at("behavior") != "Isolated" && !(keeps_matches && covers)) {
    refuse_step("pre_tokenizer", step);
  }
  pipeline.cuts.push_back(pattern);
}

SplitRules read_pipeline(const Json& tokenizer) {
  SplitRules pipeline;
  for (const Json* step : steps_in(tokenizer, "normalizer")) {
    if (step->at("type") == "Replace" && has_pattern(*step, " ") &&
        step->at("content").get<std::string>() == kSpaceMark) {
      pipeline.marks_spaces = true;
    } else if (step->at("type") != "NFC") {
      refuse_step("normalizer", *step);
    }
  }
  for (const Json* step : steps_in(tokenizer, "pre_tokenizer")) {
    const Json& type = step->at("type");
    if (pipeline.is_byte_level) fail_input("its pre_tokenizer goes on after ByteLevel");
    if (type == "Split") {
      read_split(*step, pipeline);
    } else if (type == "Digits" && is_on(*step, "individual_digits", false)) {
      pipeline.cuts.emplace_back(R"(\p{N})");
    } else if (type == "ByteLevel" && !is_on(*step, "add_prefix_space", false)) {
      if (is_on(*step, "use_regex", true)) pipeline.cuts.emplace_back(kByteLevelWords);
      pipeline.is_byte_level = true;
    } else {
      refuse_step("pre_tokenizer", *step);
    }
  }
  if (pipeline.is_byte_level == pipeline.marks_spaces) {
    fail_input("it must either spell bytes with ByteLevel or replace spaces with U+2581");
  }
  return pipeline;
}

// A token whose own text the merges do not turn into it. Without one, ignore_merges has no effect.
std::optional<std::string> find_unreachable(const Json& tokenizer, BpeSpec spec) {
  spec.ignore_merges = false;
  const Bpe model(std::move(spec));
  const Vocabulary& vocabulary = model.vocabulary();
  std::vector<bool> is_added(vocabulary.size());
  for (const Json& token : tokenizer.value("added_tokens", Json::array())) {
    const TokenId id = vocabulary.find(token.at("content").get<std::string>());
    if (id != kNoToken) is_added[id] = true;
  }
  Bpe::Scratch scratch;
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    if (is_added[id] || vocabulary.token(id).empty()) continue;
    ids.clear();
    model.encode(vocabulary.token(id), scratch, ids);
    if (ids.size() != 1 || ids[0] != id) return std::string(vocabulary.token(id));
  }
  return std::nullopt;
}

}  // namespace

const NamedPreTokenizer& find_pre_tokenizer(const Json& tokenizer, const BpeSpec& model,
                                            std::span<const std::string> preferred,
                                            std::string_view source) try {
  const SplitRules pipeline = read_pipeline(tokenizer);
  if (!pipeline.is_byte_level && !model.byte_fallback) fail_input("it has no byte_fallback");
  const auto merit = [&](const NamedPreTokenizer& pre) {
    return std::pair(pre.ignores_merges == model.ignore_merges,
                     std::ranges::find(preferred, pre.name) != preferred.end());
  };
  const NamedPreTokenizer* best = nullptr;
  for (const NamedPreTokenizer& pre : named_pre_tokenizers()) {
    const bool cuts_alike =
        pre.cuts == pipeline.cuts && pre.is_byte_level == pipeline.is_byte_level;
    if (pre.is_written && cuts_alike && (best == nullptr || merit(pre) > merit(*best))) best = &pre;
  }
  if (best == nullptr) fail_input("it cuts text at {:.600}", dump_json(pipeline.cuts));
  if (best->ignores_merges != model.ignore_merges) {
    if (const std::optional<std::string> token = find_unreachable(tokenizer, model)) {
      fail_input("ignore_merges is {}, unlike in '{}', which changes the ids of '{:.80}'",
                 model.ignore_merges, best->name, *token);
    }
  }
  return *best;
} catch (const InputError& error) {
  fail_input(
      "{}: no pre-tokenizer of llama.cpp is known to equal this one: {}. Export with "
      "@format=hf or gguf-adapter instead",
      source, error.what());
}

}  // namespace graft
