// The generator's cache, against passes that have none.

#include "generate/generator.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "model/tiny_model.h"

namespace graft::testing {
namespace {

using Tokens = std::vector<TokenId>;

constexpr Index kNewTokens = 6;

ModelSpec only_delta_rule() {
  ModelSpec spec = tiny_spec(Kind::Hybrid);
  spec.blocks = {spec.blocks[2], spec.blocks[2]};
  return spec;
}

class Generation {
 public:
  explicit Generation(const ModelSpec& spec) : model_(spec, [](const Tensor&) { return false; }) {}

  Generator generator(Index pages, Index states) {
    const KvCache::Costs costs = KvCache::costs(model_.spec(), *backend_);
    budget_ = {Index{1} << 40, pages * costs.page + states * costs.state};
    return {model_.spec(), decoder_, *backend_, budget_, [] {}};
  }

  std::vector<Tokens> prompts(const std::vector<Index>& lengths) const {
    std::vector<Tokens> all;
    for (const Row& row : random_rows(lengths, model_.spec().vocabulary)) all.push_back(row.tokens);
    return all;
  }

  /// Continues each prompt in place, and expects the tokens that whole passes give. Returns the
  /// most sequences that ran at once.
  std::size_t expect_greedy(Generator& generator, std::vector<Tokens>& sequences) {
    const std::vector<Tokens> prompts = sequences;
    std::set<std::size_t> running;
    std::size_t most = 0;
    const GenerationSettings settings{.sampling = {kNewTokens}};
    std::vector<GenerationRequest> requests;
    for (const Tokens& prompt : prompts) requests.push_back({prompt, &settings});
    generator.generate(requests, {}, [&](const AnswerEvent& event) {
      sequences[event.answer].push_back(event.token.value());
      running.insert(event.answer);
      most = std::max(most, running.size());
      if (event.finish != Finish::None) running.erase(event.answer);
      return true;
    });
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      EXPECT_EQ(sequences[i], without_cache(prompts[i])) << "prompt " << i;
    }
    return most;
  }

 private:
  Tokens without_cache(Tokens tokens) {
    for (Index i = 0; i < kNewTokens; ++i) {
      tokens.push_back(0);
      Row row{tokens, Tokens(tokens.size(), kNoLabel)};
      row.labels.back() = 0;
      const Matrix last = decoder_.logits(model_.batch_of({&row, 1}));
      const std::span<const float> logits(last.floats(), last.cols);
      tokens.back() = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
    }
    return tokens;
  }

  TinyModel model_;
  MemoryBudget budget_;
  std::unique_ptr<Backend> backend_ = make_cpu_backend(DType::F32, supported_isas().back(), 1);
  Decoder decoder_{model_.spec(), model_.weights(), *backend_};
};

TEST(Generator, ReusesTheStatesThatItsMemoryHolds) {
  for (const ModelSpec& spec :
       {tiny_spec(Kind::Hybrid), tiny_spec(Kind::Streams), only_delta_rule()}) {
    Generation generation(spec);
    for (const Index states : {1, 3}) {
      Generator generator = generation.generator(states, states);
      std::vector<Tokens> sequences = generation.prompts({3, 1, 40, 2, 9, 5, 2});
      EXPECT_EQ(generation.expect_greedy(generator, sequences), states);
    }
  }
}

TEST(Generator, CutsPromptsThatOverflowAPass) {
  Generation generation(tiny_spec(Kind::Hybrid));
  Generator generator = generation.generator(16, 5);
  std::vector<Tokens> sequences = generation.prompts({150, 140, 130, 95, 7});
  EXPECT_EQ(generation.expect_greedy(generator, sequences), 5);
}

TEST(Generator, ContinuesAChatWhetherOrNotItsPastIsRewritten) {
  for (const ModelSpec& spec : {tiny_spec(Kind::Streams), only_delta_rule()}) {
    Generation generation(spec);
    Generator generator = generation.generator(4, 2);
    std::vector<Tokens> chat = generation.prompts({5});
    for (const std::size_t dropped : {0, 0, 1, 2, 4, 0, 3}) {
      chat[0].resize(chat[0].size() - dropped);
      generation.expect_greedy(generator, chat);
    }
    chat.push_back({4, 7});
    generation.expect_greedy(generator, chat);
  }
}

TEST(Generator, RefusesMemoryThatHoldsNoSequence) {
  const auto refusal = [](const ModelSpec& spec, Index pages, Index states) -> std::string {
    Generation generation(spec);
    Generator generator = generation.generator(pages, states);
    std::vector<Tokens> sequences = generation.prompts({70});
    try {
      generation.expect_greedy(generator, sequences);
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  };
  EXPECT_THAT(refusal(only_delta_rule(), 2, 0), ::testing::HasSubstr("recurrent state needs"));
  EXPECT_THAT(refusal(tiny_spec(Kind::Hybrid), 2, 0), ::testing::HasSubstr("free for 64 tokens"));
  EXPECT_EQ(refusal(tiny_spec(Kind::Hybrid), 2, 1), "");
}

}  // namespace
}  // namespace graft::testing
