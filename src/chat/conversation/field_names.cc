#include "chat/conversation/field_names.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/function_ref.h"

namespace graft {
namespace {

using enum Meaning;

constexpr std::string_view kWeights = "train training trainable loss weight loss_weight loss_scale";
constexpr std::string_view kReasonings =
    "reasoning_content reasoning thinking reasoning_text tool_plan";
constexpr std::string_view kSystems = "system system_prompt system_message system_instruction";
constexpr std::string_view kIds = "tool_call_id tool_use_id call_id id";

/// A word that ends in `*` stands for all that begin so. The first row with a word of the name
/// wins.
constexpr std::array<std::pair<Meaning, std::string_view>, 13> kTellingWords = {{
    {OtherMask, "train* untrain* notrain* dotrain* loss* noloss* mask* unmask* weight* reweight*"},
    {Preference, "chosen rejected preferred dispreferred kto"},
    {Label, "label labels reward rewards advantage advantages desirable"},
    {Metadata,
     "id ids idx index uid uuid count num length len source version signature tokens language "
     "type"},
    {Media, "image images img video videos audio audios pixel attachments"},
    {History, "history"},
    {Context, "context contexts passage passages documents"},
    {Choices, "choices choice options option endings distractor*"},
    {System, "system sys"},
    {Input, "instructions story paragraph paragraphs schema table evidence hint premise ctx"},
    {Reasoning, "reasoning thinking thought thoughts"},
    {Topic, "category class intent sentiment emotion topic tag tags translation"},
    {Metadata,
     "meta* url link title date time timestamp created added year path file filename name split "
     "license author lang hash dump score unnamed column row"},
}};

bool is_capital(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool is_small(char letter) { return letter >= 'a' && letter <= 'z'; }

bool any_word(std::string_view list, FunctionRef<bool(std::string_view)> test) {
  while (!list.empty()) {
    const std::string_view word = list.substr(0, list.find(' '));
    if (test(word)) return true;
    list.remove_prefix(std::min(word.size() + 1, list.size()));
  }
  return false;
}

/// In lower case. A capital after a small letter begins a word too.
std::vector<std::string> words_of_name(std::string_view name) {
  std::vector<std::string> words;
  char last = '\0';
  for (const char letter : name) {
    if (is_small(letter) || is_capital(letter)) {
      if (!is_small(last) ? !is_capital(last) : is_capital(letter)) words.emplace_back();
      words.back() += is_capital(letter) ? static_cast<char>(letter + ('a' - 'A')) : letter;
    }
    last = letter;
  }
  return words;
}

Meaning meaning_of_words(std::string_view name) {
  const std::vector<std::string> words = words_of_name(name);
  const auto in_name = [&](std::string_view listed) {
    return std::ranges::any_of(words, [&](const std::string& word) {
      return listed.ends_with('*') ? word.starts_with(listed.substr(0, listed.size() - 1))
                                   : word == listed;
    });
  };
  for (const auto& [meaning, listed] : kTellingWords) {
    if (any_word(listed, in_name)) return meaning;
  }
  return Unknown;
}

// A file's rows repeat a few names.
Meaning remembered_meaning(std::string_view name) {
  constexpr std::size_t kMaxKept = 1024;
  constexpr std::size_t kMaxNameBytes = 256;
  thread_local std::unordered_map<std::string, Meaning> known;
  if (known.size() == kMaxKept) known.clear();
  const auto [entry, is_new] = known.try_emplace(std::string(name.substr(0, kMaxNameBytes)));
  if (is_new) entry->second = meaning_of_words(entry->first);
  return entry->second;
}

}  // namespace

std::string fold_name(std::string_view name) {
  std::string folded;
  for (const char letter : name) {
    if (letter == '_' || letter == '-' || letter == ' ' || letter == '\t') continue;
    folded += is_capital(letter) ? static_cast<char>(letter + ('a' - 'A')) : letter;
  }
  return folded;
}

NameTable::NameTable(std::initializer_list<std::pair<Meaning, std::string_view>> names) {
  for (const auto& listed : names) {
    any_word(listed.second, [&](std::string_view name) {
      const auto rank = static_cast<int>(entries_.size());
      entries_.try_emplace(fold_name(name), Entry{listed.first, name, rank});
      return false;
    });
  }
}

NameTable::Entry NameTable::find(std::string_view name) const {
  const auto found = entries_.find(fold_name(name));
  return found != entries_.end() ? found->second : Entry{remembered_meaning(name)};
}

const NameTable& row_names() {
  static const NameTable kNames = {
      {Tokens, "input_ids"},
      {Label, "labels label is_correct is_safe correctness helpfulness"},
      {Padding, "attention_mask"},
      {Weight, "completion_mask assistant_masks assistant_mask loss_mask loss_weights"},
      {OtherMask, "weight loss_weight train"},
      {Positions, "position_ids"},
      {Lengths, "seq_lengths seq_lens"},
      {Segments, "segments"},
      {Messages, "messages conversations conversation contents"},
      {History, "history chat_history"},
      {System, kSystems},
      {Context, "context passage article contexts passages document background"},
      {Prompt, "prompt instruction question query problem text_input input_text message_1"},
      {Input, "input inputs"},
      {Choices, "choices options endings"},
      {Answer,
       "completion output answer response answers target targets solution output_text generation "
       "answer_key message_2 summary cop"},
      {Reasoning, kReasonings},
      {Remark,
       "explanation rationale cot complex_cot reflection corrected revision critiques prompt_len "
       "prompt_length cu_seqlens seq_idx segment_ids sequence_ids document_ids"},
      {Calls, "tool_calls function_call"},
      {Text, "text content"},
      {Tools, "tools functions tool_config"},
      {Variables, "chat_template_kwargs"},
      {Preference, "completions response_j response_k"},
      {Media, "objects"},
      {Role, "role"},
  };
  return kNames;
}

const NameTable& message_names() {
  static const NameTable kNames = {
      {Role, "role from speaker author"},
      {Type, "type"},
      {Text, "content value parts text refusal"},
      {Reasoning, kReasonings},
      {Reasoning, "thought"},
      {Calls, "tool_calls function_call"},
      {Media, "files"},
      {Result, "tool_responses"},
      {Name, "name"},
      {Id, "tool_call_id"},
      {Weight, kWeights},
      {Masked, "masked"},
      {OtherMask, "skip ignore exclude learn"},
      {Offsets, "train_detail training_detail"},
      {IsCall, "ipython"},
      {EndsTurn, "eot"},
      {Channel, "channel"},
      {Native, "function_calls functions tools"},
      {Preference, "candidates"},
  };
  return kNames;
}

const NameTable& exchange_names() {
  static const NameTable kNames = {
      {System, kSystems},
      {Prompt, "human user input query question prompt"},
      {Answer, "assistant gpt bot output response answer"},
  };
  return kNames;
}

const NameTable& part_names() {
  static const NameTable kNames = {
      {Type, "type"},
      {Text, "text value content refusal json response output"},
      {Reasoning, kReasonings},
      {IsThought, "thought"},
      {Calls, "function function_call tool_use tool_call"},
      {Result, "function_response tool_result"},
      {Name, "name"},
      {Id, kIds},
      {Arguments, "arguments args input parameters"},
      {Weight, kWeights},
      {Masked, "masked"},
      {Media, "inline_data file_data file document"},
      {Metadata, "cache_point"},
  };
  return kNames;
}

const NameTable& tool_names() {
  static const NameTable kNames = {
      {Tools, "tools function_declarations"},
      {Calls, "function tool_spec"},
      {Arguments, "parameters input_schema parameters_json_schema"},
  };
  return kNames;
}

const NameTable& role_values() {
  static const NameTable kNames = {
      {System, "system"},
      {Developer, "developer"},
      {Prompt, "user human prompter"},
      {Answer, "assistant gpt chatgpt bard bing model bot chatbot ai"},
      {Calls, "function_call tool_call"},
      {Result,
       "tool ipython function observation observations function_response tool_response "
       "environment"},
  };
  return kNames;
}

const NameTable& type_values() {
  static const NameTable kNames = {
      {Text, "text input_text output_text refusal"},
      {Reasoning, "reasoning thinking"},
      {Calls, "tool_call tool_use function_call"},
      {Result, "tool_result function_call_output"},
      {Media, "image image_url input_image video video_url audio audio_url input_audio"},
  };
  return kNames;
}

}  // namespace graft
