#include "tokenizer/sentencepiece_model.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

[[noreturn]] void refuse_broken(std::string_view fault) {
  fail_input(
      "it is not a whole SentencePiece model ({}); download it again, or put the model's "
      "tokenizer.json beside it",
      fault);
}

// Walks over the fields of one protobuf message.
class Fields {
 public:
  explicit Fields(std::string_view bytes) : rest_(bytes) {}

  bool next() {
    if (rest_.empty()) return false;
    const std::uint64_t tag = varint();
    number_ = tag >> 3;
    wire_ = static_cast<Wire>(tag & 7);
    if (wire_ == Wire::Varint) {
      integer_ = varint();
    } else if (wire_ == Wire::Bytes) {
      bytes_ = take(varint());
    } else if (wire_ == Wire::Fixed32 || wire_ == Wire::Fixed64) {
      bytes_ = take(wire_ == Wire::Fixed32 ? 4 : 8);
    } else {
      refuse_broken("a field has an unknown encoding");
    }
    return true;
  }

  std::uint64_t number() const { return number_; }

  std::int64_t integer() const {
    expect(Wire::Varint);
    return static_cast<std::int64_t>(integer_);
  }

  float real() const {
    expect(Wire::Fixed32);
    std::array<char, 4> bits{};
    bytes_.copy(bits.data(), bits.size());
    return std::bit_cast<float>(bits);
  }

  std::string_view bytes() const {
    expect(Wire::Bytes);
    return bytes_;
  }

  std::string text() const {
    if (!utf8::is_valid(bytes())) refuse_broken("a text is not UTF-8");
    return std::string(bytes_);
  }

 private:
  enum class Wire : std::uint8_t { Varint, Fixed64, Bytes, Fixed32 = 5 };

  void expect(Wire wire) const {
    if (wire_ != wire) refuse_broken("a field has the wrong encoding");
  }

  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) refuse_broken("it is cut off");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    refuse_broken("a number is too long");
  }

  std::string_view rest_;
  std::uint64_t number_ = 0;
  Wire wire_ = Wire::Varint;
  std::uint64_t integer_ = 0;
  std::string_view bytes_;
};

// The numbers of the fields are those of sentencepiece_model.proto.
Piece read_piece(std::string_view message) {
  Piece piece;
  for (Fields field(message); field.next();) {
    if (field.number() == 1) piece.text = field.text();
    if (field.number() == 2) piece.score = field.real();
    if (field.number() == 3) {
      if (field.integer() < 1 || field.integer() > 6) refuse_broken("a piece has an unknown type");
      piece.type = static_cast<PieceType>(field.integer());
    }
  }
  if (piece.text.empty()) refuse_broken("a piece is empty");
  if (std::isnan(piece.score)) refuse_broken("a score is not a number");
  return piece;
}

void read_trainer(std::string_view message, SentencePieceModel& model) {
  std::int64_t type = 1;
  std::array<std::string, 3> texts = {"<unk>", "<s>", "</s>"};
  std::array<bool, 3> are_used = {true, true, true};
  for (Fields field(message); field.next();) {
    const std::uint64_t number = field.number();
    if (number == 3) type = field.integer();
    if (number == 24 && field.integer() != 0) {
      fail_input("treat_whitespace_as_suffix is not supported");
    }
    if (number == 35) model.byte_fallback = field.integer() != 0;
    if (number >= 40 && number <= 42) are_used.at(number - 40) = field.integer() >= 0;
    if (number >= 45 && number <= 47 && !field.bytes().empty())
      texts.at(number - 45) = field.text();
  }
  constexpr std::array kTypes = {"Unigram", "BPE", "word", "character"};
  if (type < 1 || type > 4) refuse_broken("its type is unknown");
  if (type != 2) {
    fail_input("SentencePiece's {} models are not supported; only BPE is", kTypes.at(type - 1));
  }
  constexpr std::array kNames = {"unk_token", "bos_token", "eos_token"};
  for (std::size_t role = 0; role < kNames.size(); ++role) {
    if (are_used[role]) model.named_tokens[kNames[role]] = texts[role];
  }
}

void read_normalizer(std::string_view message, SentencePieceModel& model) {
  std::string name;
  bool has_rules = false;
  for (Fields field(message); field.next();) {
    if (field.number() == 1) name = field.text();
    if (field.number() == 2) has_rules = !field.bytes().empty();
    if (field.number() == 3) model.adds_space_prefix = field.integer() != 0;
    if (field.number() == 4) model.trims_spaces = field.integer() != 0;
    if (field.number() == 5 && field.integer() == 0) {
      fail_input("a model without escape_whitespaces is not supported");
    }
  }
  if (has_rules) model.normalization = name.empty() ? "unnamed" : name;
}

}  // namespace

SentencePieceModel parse_sentencepiece_model(std::string_view bytes, std::string_view source) try {
  SentencePieceModel model;
  // Protobuf reads a repeated message as the sum of its parts.
  std::string trainer;
  std::string normalizer;
  for (Fields field(bytes); field.next();) {
    if (field.number() == 1) {
      if (model.pieces.size() == kMaxTokens) {
        fail_input("it has more pieces than the limit of {}", kMaxTokens);
      }
      model.pieces.push_back(read_piece(field.bytes()));
    }
    if (field.number() == 2) trainer += field.bytes();
    if (field.number() == 3) normalizer += field.bytes();
  }
  if (model.pieces.empty() || trainer.empty() || normalizer.empty()) {
    refuse_broken("its pieces or settings are missing");
  }
  read_trainer(trainer, model);
  read_normalizer(normalizer, model);
  return model;
} catch (const InputError& error) {
  fail_input("{}: {}", source, error.what());
}

SentencePieceModel read_sentencepiece_model(const Path& file) {
  return parse_sentencepiece_model(read_file(file, kMaxSentencePieceBytes), file.string());
}

}  // namespace graft
