#include "model/decoder.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference/reference_backend.h"
#include "generate/kv_cache.h"
#include "model/allocations.h"
#include "model/tiny_model.h"

namespace graft::testing {
namespace {

using Floats = std::vector<float>;

/// More than one slice of the head.
constexpr Index kLargeVocabulary = 1601;
/// A result lies behind about a hundred f32 roundings of 6e-8, which the blocks amplify a little.
constexpr double kRounding = 2e-5;

std::unique_ptr<Backend> cpu(DType compute = DType::F32, int threads = 1) {
  return make_cpu_backend(compute, supported_isas().back(), threads);
}

Floats copy_of(std::span<const float> values) { return {values.begin(), values.end()}; }

double norm_of(const Floats& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

/// Within kRounding of the norm. A gradient that cancels to nothing, as a key's bias does, keeps
/// the rounding of its terms, whose norm is about 1.
void expect_near(const Floats& actual, const Floats& expected, const std::string& name) {
  ASSERT_EQ(actual.size(), expected.size()) << name;
  Floats errors(actual.size());
  for (std::size_t i = 0; i < errors.size(); ++i) errors[i] = actual[i] - expected[i];
  EXPECT_LE(norm_of(errors), kRounding * std::max(norm_of(expected), 1.0)) << name;
}

struct Result {
  Floats logprobs;
  std::vector<Floats> gradients;

  bool operator==(const Result&) const = default;
};

/// Each label counts differently, and some against the others.
float dlogprob(TokenId label) { return 0.1F * static_cast<float>(label % 7 - 4); }

std::span<const float> accumulate(Decoder& decoder, const Batch& batch, int checkpointed = 0) {
  static Floats dlogprobs;
  dlogprobs.resize(batch.labels.size());
  std::ranges::transform(batch.labels, dlogprobs.begin(), dlogprob);
  decoder.forward(batch, {checkpointed});
  decoder.backward(dlogprobs);
  return decoder.results();
}

Result train(TinyModel& model, Decoder& decoder, const Batch& batch, int recomputed = 0) {
  return {copy_of(accumulate(decoder, batch, recomputed)), model.take_gradients()};
}

Result train(TinyModel& model, Backend& backend, const Batch& batch, int recomputed = 0) {
  Decoder decoder(model.spec(), model.weights(), backend);
  return train(model, decoder, batch, recomputed);
}

void expect_near(const Result& actual, const Result& expected, const TinyModel& model) {
  expect_near(actual.logprobs, expected.logprobs, "logprobs");
  for (std::size_t i = 0; i < model.tensors().size(); ++i) {
    expect_near(actual.gradients[i], expected.gradients[i], model.tensors()[i].name);
  }
}

/// The loss's slope along `direction`, by central differences of the fourth order.
double measured_slope(Decoder& decoder, const Batch& batch, std::span<float> values,
                      const Floats& direction) {
  constexpr float kStep = 0x1p-7F;
  const Floats original = copy_of(values);
  const auto loss = [&](float steps) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = original[i] + steps * kStep * direction[i];
    }
    const std::span<const float> logprobs = decoder.score(batch);
    double sum = 0;
    for (std::size_t i = 0; i < logprobs.size(); ++i)
      sum += double{dlogprob(batch.labels[i])} * logprobs[i];
    return sum;
  };
  const double slope = (8 * (loss(1) - loss(-1)) - (loss(2) - loss(-2))) / (12 * kStep);
  std::copy(original.begin(), original.end(), values.begin());
  return slope;
}

/// Every token takes all experts, since a choice that flips between two steps is no slope.
ModelSpec without_choices(ModelSpec spec) {
  for (BlockSpec& block : spec.blocks) {
    auto* experts = std::get_if<ExpertsSpec>(&block.feed_forward);
    if (experts != nullptr) experts->routing.chosen = experts->routing.experts;
  }
  return spec;
}

/// For each kind of tiny model.
class DecoderTest : public ::testing::TestWithParam<Kind> {
 protected:
  static ModelSpec spec() { return tiny_spec(GetParam()); }
  /// The experts' LoRA has none.
  static float usual_dropout() { return GetParam() == Kind::Hybrid ? 0 : 0.25F; }

  /// Checks each tensor that `trains` along a random direction, and that the others get nothing.
  static void expect_true_gradients(const ModelSpec& spec, const Selection& has_lora,
                                    const Selection& trains, float dropout) {
    TinyModel model(without_choices(spec), has_lora);
    model.train_only(trains);
    const auto backend = make_reference_backend(DType::F32);
    Decoder decoder(model.spec(), model.weights(), *backend);
    const Batch batch = model.batch_of(random_rows({8, 2, 4}, spec.vocabulary), dropout);
    const Result result = train(model, decoder, batch);
    expect_near(copy_of(decoder.score(batch)), result.logprobs, "scores");
    Random random(11);
    for (std::size_t i = 0; i < model.tensors().size(); ++i) {
      const Tensor& tensor = model.tensors()[i];
      const Floats& gradient = result.gradients[i];
      if (!trains(tensor)) {
        EXPECT_EQ(norm_of(gradient), 0) << tensor.name;
        continue;
      }
      Floats direction(gradient.size());
      for (float& value : direction) value = static_cast<float>(2 * random.uniform() - 1);
      const double slope =
          std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
      // The loss carries about 4e-7 of rounding, which the step turns into 5e-5 of slope.
      EXPECT_NEAR(slope, measured_slope(decoder, batch, tensor.values(), direction),
                  2e-4 * (1 + norm_of(gradient)))
          << tensor.name;
    }
  }
};

std::string kind_name(const ::testing::TestParamInfo<Kind>& test) {
  constexpr std::array kNames{"Modern", "Classic", "Sharing", "Latent", "Hybrid", "Streams"};
  return kNames.at(static_cast<std::size_t>(test.param));
}

INSTANTIATE_TEST_SUITE_P(, DecoderTest,
                         ::testing::Values(Kind::Modern, Kind::Classic, Kind::Sharing, Kind::Latent,
                                           Kind::Hybrid, Kind::Streams),
                         kind_name);

TEST_P(DecoderTest, GradientsOfAllWeights) {
  expect_true_gradients(spec(), nothing, everything, 0);
}

TEST_P(DecoderTest, GradientsOfLora) {
  expect_true_gradients(spec(), in_blocks, lora, 0);
  expect_true_gradients(spec(), everything, lora, usual_dropout());
}

TEST_P(DecoderTest, GradientsThroughAHeadOfSeveralSlices) {
  const ModelSpec large = tiny_spec(GetParam(), kLargeVocabulary);
  const auto outside = [](const Tensor& tensor) { return !in_blocks(tensor); };
  const auto final_norm = [](const Tensor& tensor) { return tensor.spec.role == Role::FinalNorm; };
  expect_true_gradients(large, nothing, final_norm, 0);
  expect_true_gradients(large, outside, outside, 0);
}

TEST_P(DecoderTest, AGradientDoesNotDependOnWhatElseTrains) {
  const auto backend = cpu();
  for (const float dropout : {0.0F, usual_dropout()}) {
    TinyModel model(spec(), everything);
    const Batch batch = model.batch_of(random_rows({9, 3}, model.spec().vocabulary), dropout);
    model.train_only(everything);
    const Result all = train(model, *backend, batch);
    for (const Tensor& chosen : model.tensors()) {
      SCOPED_TRACE(chosen.name + " alone");
      const auto trains = [&](const Tensor& tensor) {
        return chosen.lora ? tensor.lora && tensor.module == chosen.module : &tensor == &chosen;
      };
      model.train_only(trains);
      Result expected = all;
      for (std::size_t i = 0; i < expected.gradients.size(); ++i) {
        Floats& gradient = expected.gradients[i];
        if (!trains(model.tensors()[i])) gradient.assign(gradient.size(), 0);
      }
      const Result alone = train(model, *backend, batch);
      expect_near(alone, expected, model);
      EXPECT_TRUE(train(model, *backend, batch, 2) == alone) << "with checkpointing";
    }
  }
}

TEST_P(DecoderTest, TheCpuBackendAgreesWithTheReference) {
  TinyModel model(tiny_spec(GetParam(), kLargeVocabulary), in_blocks);
  const Batch batch = model.batch_of(random_rows({70, 2, 9}, kLargeVocabulary), usual_dropout());
  for (const auto trains : {lora, everything}) {
    model.train_only(trains);
    const Result expected = train(model, *make_reference_backend(DType::F32), batch);
    for (const Isa isa : supported_isas()) {
      SCOPED_TRACE(isa_name(isa));
      expect_near(train(model, *make_cpu_backend(DType::F32, isa, 2), batch), expected, model);
    }
  }
}

TEST_P(DecoderTest, CheckpointingAndThreadsChangeNoBit) {
  TinyModel model(spec(), in_blocks);
  const Batch batch =
      model.batch_of(random_rows({150, 2, 31}, model.spec().vocabulary), usual_dropout());
  for (const DType compute : {DType::F32, DType::BF16}) {
    for (const auto trains : {lora, everything}) {
      model.train_only(trains);
      const Result expected = train(model, *cpu(compute), batch);
      for (int recomputed = 0; recomputed <= std::ssize(model.spec().blocks); ++recomputed) {
        EXPECT_TRUE(train(model, *cpu(compute, 3), batch, recomputed) == expected)
            << dtype_name(compute) << ", " << recomputed << " blocks run again";
      }
    }
  }
}

TEST_P(DecoderTest, RowsTogetherGiveWhatTheyGiveApart) {
  TinyModel model(spec(), everything);
  model.train_only(everything);
  const auto backend = cpu();
  Decoder decoder(model.spec(), model.weights(), *backend);
  const std::vector<Row> rows = random_rows({40, 2, 1, 7}, model.spec().vocabulary);
  Result apart;
  for (const Row& row : rows) {
    const auto logprobs = accumulate(decoder, model.batch_of({&row, 1}, usual_dropout()));
    apart.logprobs.insert(apart.logprobs.end(), logprobs.begin(), logprobs.end());
  }
  apart.gradients = model.take_gradients();
  expect_near(train(model, decoder, model.batch_of(rows, usual_dropout())), apart, model);
  if (usual_dropout() == 0) return;
  EXPECT_NE(copy_of(decoder.score(model.batch_of(rows, usual_dropout()))),
            copy_of(decoder.score(model.batch_of(rows))))
      << "dropout does nothing";
}

TEST_P(DecoderTest, SegmentsGiveWhatEachAdapterGivesAlone) {
  TinyModel model(spec(), nothing);
  const auto experts_or_head = [](const Tensor& tensor) {
    return tensor.spec.experts > 0 || !in_blocks(tensor);
  };
  std::array<TinyModel, 3> adapters{TinyModel(spec(), everything, 5),
                                    TinyModel(spec(), in_blocks, 2),
                                    TinyModel(spec(), experts_or_head, 3)};
  const auto backend = cpu();
  Decoder decoder(model.spec(), model.weights(), *backend);
  const std::vector<Row> rows = random_rows({30, 6, 9, 2, 17, 5, 4, 11}, model.spec().vocabulary);
  for (const int checkpointed : {0, 2}) {
    Batch together = model.batch_of({}, usual_dropout());
    std::vector<Result> alone;
    for (std::size_t i = 0; i < adapters.size(); ++i) {
      adapters[i].train_only(lora);
      const std::span own = std::span(rows).subspan(3 * i, 2);
      alone.push_back(train(adapters[i], decoder, adapters[i].batch_of(own, usual_dropout())));
      together.adapter = adapters[i].loras();
      for (const Row& row : own) together.add_labelled(row.tokens, row.labels, row.key);
      // A row of the base lies between each two adapters.
      together.adapter = {};
      if (i < 2) together.add_labelled(rows[3 * i + 2].tokens, rows[3 * i + 2].labels);
    }
    const Floats logprobs = copy_of(accumulate(decoder, together, checkpointed));
    for (std::size_t i = 0; i < adapters.size(); ++i) {
      const Range outputs = together.segments.at(2 * i).outputs;
      expect_near({copy_of(std::span(logprobs).subspan(outputs.first, outputs.count)),
                   adapters[i].take_gradients()},
                  alone[i], adapters[i]);
    }
  }
}

TEST_P(DecoderTest, APassIgnoresWhatTheLastOneLeftBehind) {
  TinyModel model(spec(), everything);
  const Batch batch = model.batch_of(random_rows({9, 5}, model.spec().vocabulary), usual_dropout());
  for (const DType compute : {DType::F32, DType::BF16}) {
    model.train_only(everything);
    const Result expected = train(model, *cpu(compute), batch);
    const auto backend = cpu(compute);
    Decoder decoder(model.spec(), model.weights(), *backend);
    const std::span<float> embedding = model.tensors().front().values();
    const Floats original = copy_of(embedding);
    std::fill(embedding.begin(), embedding.end(), std::numeric_limits<float>::quiet_NaN());
    const Batch longer = model.batch_of(random_rows({100}, model.spec().vocabulary));
    EXPECT_TRUE(std::isnan(train(model, decoder, longer).logprobs.back()));
    std::copy(original.begin(), original.end(), embedding.begin());
    EXPECT_TRUE(train(model, decoder, batch) == expected);
  }
}

/// Six pages and two states for each block, with NaN wherever nothing has been stored.
class Cache {
 public:
  explicit Cache(const ModelSpec& spec) : cache_(spec, *backend_, 6, 2) {
    for (const BlockKvCache& block : cache_.blocks()) {
      for (const Matrix& matrix : {block.keys, block.values, block.index_keys, block.memory,
                                   block.mixer_inputs, block.ngram_inputs}) {
        if (matrix) backend_->run(Fill{matrix, std::nanf("")});
      }
    }
  }

  Batch batch(const TinyModel& model) const {
    return {.cache = cache_.blocks(), .adapter = model.loras()};
  }

 private:
  std::unique_ptr<Backend> backend_ = cpu();
  KvCache cache_;
};

TEST_P(DecoderTest, CachedDecodingMatchesTheUncachedPass) {
  // A cache does not outlast a change of RoPE, so every sequence here is a long one.
  ModelSpec always_long = spec();
  always_long.long_rope.trained_length = std::min<Index>(always_long.long_rope.trained_length, 1);
  TinyModel model(always_long, everything);
  const Index vocabulary = model.spec().vocabulary;
  const auto backend = cpu();
  Decoder decoder(model.spec(), model.weights(), *backend);
  std::vector<Row> rows = random_rows({150, 150}, vocabulary);
  std::vector<Floats> expected;
  for (Row& row : rows) {
    row.labels = row.tokens;
    expected.push_back(copy_of(decoder.score(model.batch_of({&row, 1}))));
  }

  // Each step's tokens for the two rows: prompts in pieces, and single tokens across pages' ends.
  const std::vector<std::array<Index, 2>> steps{{30, 1}, {32, 1}, {1, 70}, {1, 55},
                                                {1, 1},  {1, 1},  {63, 1}, {3, 2}};
  const std::array<std::vector<std::int32_t>, 2> pages{{{4, 0, 3}, {1, 5, 2}}};
  const Cache cache(model.spec());
  std::array<Index, 2> past{};
  for (const std::array<Index, 2>& step : steps) {
    const bool wants_output = &step != &steps.front();
    Batch batch = cache.batch(model);
    for (int i = 0; i < 2; ++i) {
      const Index known = wants_output ? past[i] + step[i] : std::ssize(rows[i].tokens);
      batch.add_cached(std::span(rows[i].tokens).first(known), past[i], step[i], pages[i], 1 - i);
      past[i] += step[i];
    }
    const Matrix logits = decoder.logits(batch);
    ASSERT_EQ(logits.size(), wants_output ? 2 * vocabulary : 0);
    for (int i = 0; wants_output && i < 2; ++i) {
      const std::span<const float> own(logits.floats(i), vocabulary);
      double total = 0;
      for (const double logit : own) total += std::exp(logit);
      EXPECT_NEAR(own[rows[i].tokens[past[i]]] - std::log(total), expected[i][past[i] - 1],
                  kRounding)
          << "row " << i << " after " << past[i] << " tokens";
    }
  }
}

TEST_P(DecoderTest, AWarmPassAllocatesNothing) {
  TinyModel model(spec(), everything);
  model.train_only(everything);
  const std::vector<Row> rows = random_rows({90, 20}, model.spec().vocabulary);
  const Cache cache(model.spec());
  const std::vector<std::int32_t> pages{0, 1};
  for (const DType compute : {DType::F32, DType::BF16}) {
    const auto backend = cpu(compute, 2);
    Decoder decoder(model.spec(), model.weights(), *backend);
    Batch batch = model.batch_of({}, usual_dropout());
    Batch cached = cache.batch(model);
    const auto allocations = [&] {
      const std::int64_t before = allocation_count();
      batch.clear();
      for (const Row& row : rows) batch.add_labelled(row.tokens, row.labels);
      accumulate(decoder, batch, 1);
      decoder.score(batch);
      cached.clear();
      cached.add_cached(rows[0].tokens, 0, std::ssize(rows[0].tokens), pages);
      if (compute == DType::F32) decoder.logits(cached);
      return allocation_count() - before;
    };
    EXPECT_GT(allocations(), 0);
    EXPECT_EQ(allocations(), 0);
  }
}

TEST(Decoder, RefusesATokenBeyondTheVocabulary) {
  TinyModel model(tiny_spec(Kind::Modern), nothing);
  const auto backend = cpu();
  Decoder decoder(model.spec(), model.weights(), *backend);
  const auto beyond = static_cast<TokenId>(model.spec().vocabulary);
  const Row input{{beyond, 1}, {kNoLabel, 1}};
  const Row label{{1, 2}, {kNoLabel, beyond}};
  EXPECT_THROW(decoder.score(model.batch_of({&input, 1})), Error);
  EXPECT_THROW(decoder.score(model.batch_of({&label, 1})), Error);
}

}  // namespace
}  // namespace graft::testing
