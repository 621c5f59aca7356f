// The input is a data file, after one byte that chooses its name and the options.

#include <unistd.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>

#include "data/dataset.h"
#include "platform/error.h"
#include "tokenizer/pipeline/spec.h"

namespace graft {
namespace {

constexpr TokenId kEnd = 256;

// One token for each byte, and the built-in template.
ChatFormat byte_format() {
  TokenizerSpec spec;
  for (int byte = 0; byte < kEnd; ++byte) {
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  }
  spec.model.byte_fallback = true;
  spec.added_tokens = {{.text = "<e>", .special = true, .normalized = false}};
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  Reporter silent;
  return {{.tokenizer = Tokenizer(std::move(spec), "bytes"),
           .named_tokens = {{"eos_token", "<e>"}},
           .eos = kEnd,
           .end_tokens = {kEnd}},
          {},
          silent};
}

const ChatFormat& chat() {
  static const ChatFormat kFormat = byte_format();
  return kFormat;
}

void check_rows(const Dataset& data, const DataSettings& settings) {
  for (std::int64_t row = 0; row < data.rows(); ++row) {
    std::int64_t tokens = 0;
    for (const LabelledSequence& sequence : data.read(row)) {
      tokens += std::ssize(sequence.tokens);
      ensure(std::ssize(sequence.tokens) <= settings.max_length, "sequences that fit");
      for (const TokenId id : sequence.tokens) ensure(id <= kEnd, "ids in the vocabulary");
    }
    ensure(tokens == data.size(row).tokens && data.size(row).targets > 0, "the stated size");
  }
}

void read_file_with(std::uint8_t choice, std::string_view text) {
  constexpr std::array kExtensions = {"", ".csv", ".tsv", ".json"};
  constexpr std::array kEncodings = {"", "cp1255", "iso-2022-jp", "utf-16le"};
  // The top bits choose how plain text is split or, for a file with an extension, its encoding.
  const bool is_named = (choice & 3) != 0;
  // A letter, as most of the corpus begins with, chooses the defaults.
  const int way = (choice >> 6) ^ 1;
  DataSettings settings{
      .options = {.path = std::filesystem::temp_directory_path() /
                          fmt::format("fuzz-records-{}{}", ::getpid(), kExtensions[choice & 3]),
                  .raw = (choice & 4) != 0,
                  .skip_bad_rows = (choice & 8) != 0,
                  .split_by = static_cast<SplitBy>(is_named ? 0 : way),
                  .encoding = kEncodings[is_named ? way : 0]},
      .max_length = (choice & 16) != 0 ? 40 : 8192,
      .vocabulary = kEnd + 1,
      .keep_questions = true};
  // A first line that begins with % is a --prompt-template.
  if (text.starts_with('%')) {
    settings.options.prompt_template = text.substr(1, text.find('\n') - 1);
    text.remove_prefix(1 + settings.options.prompt_template.size());
  }
  std::ofstream(settings.options.path, std::ios::binary) << text;
  Reporter silent;
  try {
    if ((choice & 32) != 0) {
      PromptHabits habits;
      read_questions(settings, chat, silent, habits);
    } else {
      const Dataset data = Dataset::load(settings, chat, silent);
      check_rows(data, settings);
      for (const TrainedTurn& turn : data.turns(0).turns) {
        ensure(turn.prompt_length <= std::ssize(data.read(0).at(turn.sequence).tokens),
               "a turn's prompt within its sequence");
      }
    }
  } catch (const InputError&) {
  }
  std::filesystem::remove(settings.options.path);
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size > 0) graft::read_file_with(data[0], {reinterpret_cast<const char*>(data + 1), size - 1});
  return 0;
}
