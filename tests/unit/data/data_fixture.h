#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/dataset.h"
#include "support/helpers.h"
#include "tokenizer/pipeline/spec.h"

namespace graft::testing {

using Texts = std::vector<std::string>;

// Each byte's id is its value, and the end token is `$`.
inline ChatFormat byte_format(const ChatSettings& settings, Reporter& reporter) {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte)
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  spec.model.byte_fallback = true;
  spec.added_tokens = {{.text = "$", .special = true, .normalized = false}};
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  const std::string source =
      "{{ strftime_now('%Y ') if dated }}"
      "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}"
      "{{ 'a:' if add_generation_prompt }}";
  return {{.tokenizer = Tokenizer(std::move(spec), "bytes"),
           .eos = 256,
           .end_tokens = {256},
           .templates = {{"default", source}}},
          settings,
          reporter};
}

/// The text, with what is trained in brackets.
inline std::string show(const LabelledSequence& sequence) {
  std::string text;
  bool open = false;
  for (std::size_t i = 0; i < sequence.tokens.size(); ++i) {
    const bool trained = i < sequence.labels.size() && sequence.labels[i] != kNoLabel;
    if (std::exchange(open, trained) != trained) text += trained ? '[' : ']';
    text += sequence.tokens[i] == 256 ? '$' : static_cast<char>(sequence.tokens[i]);
  }
  return open ? text + ']' : text;
}

struct Data : ::testing::Test {
  ChatFormatSource source() {
    return [this]() -> const ChatFormat& { return chat.emplace(byte_format(chat_settings, said)); };
  }

  Dataset load(const std::string& name, const std::string& text) {
    settings.options.path = folder.write(name, text);
    said = {};
    return Dataset::load(settings, source(), said);
  }

  Texts rows(const std::string& name, const std::string& text) {
    const Dataset data = load(name, text);
    Texts shown;
    for (std::int64_t row = 0; row < data.rows(); ++row) {
      for (const LabelledSequence& sequence : data.read(row)) shown.push_back(show(sequence));
    }
    return shown;
  }

  Texts prompts(const std::string& name, const std::string& text) {
    settings.options.path = folder.write(name, text);
    Texts shown;
    PromptHabits habits;
    for (const Question& question : read_questions(settings, source(), said, habits)) {
      shown.push_back(show({question.prompt}));
    }
    return shown;
  }

  auto loading(const std::string& name, const std::string& text) {
    return [=, this] { load(name, text); };
  }

  TempFolder folder;
  RecordingReporter said;
  DataSettings settings{.vocabulary = 257};
  ChatSettings chat_settings;
  std::optional<ChatFormat> chat;
};

}  // namespace graft::testing
