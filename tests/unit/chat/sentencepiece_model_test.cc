#include "tokenizer/sentencepiece_model.h"

#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;
using testing::refuses;

// A field of fewer than 128 bytes, whose number is below 16.
std::string field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

std::string model_with(const std::string& piece) {
  // The type BPE, then a bos_id of -1.
  const std::string trainer = "\x18\x02\xC8\x02" + std::string(9, '\xFF') + "\x01";
  return field(1, piece) + field(2, trainer) + field(3, field(1, "identity"));
}

auto parsing(const std::string& bytes) {
  return [=] { parse_sentencepiece_model(bytes, "t.model"); };
}

TEST(SentencePieceModel, ReadsFieldsAndPassesOverOthers) {
  const std::string score = "\x15\x01\x01\xC0\xBF";
  const SentencePieceModel model =
      parse_sentencepiece_model(model_with(field(1, "a") + score + "\x18\x04" + field(9, "x")), "");
  ASSERT_EQ(model.pieces.size(), 1);
  EXPECT_EQ(model.pieces[0].text, "a");
  EXPECT_EQ(model.pieces[0].score, -0x1.800202p0F);
  EXPECT_EQ(model.pieces[0].type, PieceType::UserDefined);
  EXPECT_THAT(model.named_tokens,
              ElementsAre(Pair("eos_token", "</s>"), Pair("unk_token", "<unk>")));
}

TEST(SentencePieceModel, RefusesAFileCutOffAnywhere) {
  const std::string whole = model_with(field(1, "a"));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(parsing(whole.substr(0, size)), refuses("t.model: it is not a whole")) << size;
  }
}

TEST(SentencePieceModel, NamesWhatIsBroken) {
  EXPECT_THAT(parsing(model_with(field(1, "\xFF"))), refuses("not UTF-8"));
  EXPECT_THAT(parsing(model_with("")), refuses("a piece is empty"));
  EXPECT_THAT(parsing(model_with(field(1, "a") + "\x18\x07")), refuses("unknown type"));
  EXPECT_THAT(parsing(model_with(field(1, "a") + "\x15\xFF\xFF\xFF\xFF")), refuses("not a number"));
  EXPECT_THAT(parsing(model_with(field(2, "a"))), refuses("the wrong encoding"));
  EXPECT_THAT(parsing(std::string(11, '\x80')), refuses("a number is too long"));
  // Llama 3's tokenizer.model is a list of tokens in Base64.
  EXPECT_THAT(parsing("IQ== 0\nIg== 1\n"), refuses("put the model's tokenizer.json beside it"));
}

TEST(SentencePieceModel, RefusesTooManyPieces) {
  std::string bytes;
  const std::string piece = field(1, field(1, "a"));
  for (std::size_t count = 0; count <= kMaxTokens; ++count) bytes += piece;
  EXPECT_THAT(parsing(bytes), refuses("more pieces than the limit"));
}

}  // namespace
}  // namespace graft
