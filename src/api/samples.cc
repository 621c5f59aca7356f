#include "api/samples.h"

#include <algorithm>

namespace graft {
namespace {

constexpr std::int64_t kLongestSamplePrompt = 2048;
constexpr std::int64_t kLongestSampleAnswer = 128;
constexpr std::string_view kCutShort = " …";

struct Abandoned {};

std::int64_t prompt_length(const LabelledSequence& sequence) {
  std::int64_t length = std::ssize(sequence.labels);
  while (length > 0 && sequence.labels[length - 1] == kNoLabel) --length;
  while (length > 0 && sequence.labels[length - 1] != kNoLabel) --length;
  return length > 1 ? length : std::min(kLongestSampleAnswer, std::ssize(sequence.tokens) / 2);
}

void fill_column(SampleQuestions& questions, std::string SampleAnswer::*column, const Model& model,
                 const Path& adapter, const TrainOptions& options,
                 const std::function<bool()>& go_on) {
  if (!go_on()) throw Abandoned();
  // The run has said all that there is to say about these files.
  Reporter silent;
  EngineOptions chosen = {options.runtime, options.chat};
  // As a user will run it, and as it was validated.
  if (chosen.runtime.precision == Precision::Int8) chosen.runtime.precision = Precision::Auto;
  if (!adapter.empty()) chosen.adapter = Adapter::open(adapter, model, silent);
  GenerateCallbacks callbacks;
  callbacks.on_text = [&](std::size_t /*prompt*/, std::string_view /*text*/) {
    if (!go_on()) throw Abandoned();
    return true;
  };
  callbacks.on_completion = [&](std::size_t row, const Completion& answer) {
    questions.answers.rows[row].*column =
        answer.text + std::string(answer.reached_end ? "" : kCutShort);
  };
  const std::int64_t tokens = std::min(kLongestSampleAnswer, 2 * questions.longest_answer + 16);
  Engine(model, chosen, silent).generate(questions.prompts, {.max_tokens = tokens}, callbacks);
}

}  // namespace

SampleQuestions choose_samples(const Dataset& data, std::span<const std::int64_t> rows,
                               std::int64_t count, const Tokenizer& tokenizer) {
  SampleQuestions questions;
  count = std::min(count, std::ssize(rows));
  for (std::int64_t i = 0; i < count; ++i) {
    const LabelledSequence sequence = data.read(rows[i * std::ssize(rows) / count]).back();
    const std::int64_t length = prompt_length(sequence);
    if (length > kLongestSamplePrompt) continue;
    const std::span prompt = std::span(sequence.tokens).first(length);
    const std::span answer = std::span(sequence.tokens).subspan(length);
    const bool is_text = sequence.labels[1] != kNoLabel;
    questions.prompts.push_back({{prompt.begin(), prompt.end()}, is_text || !data.uses_template()});
    questions.answers.rows.push_back(
        {tokenizer.decode(prompt, false), tokenizer.decode(answer, true)});
    questions.longest_answer = std::max(questions.longest_answer, std::ssize(answer));
  }
  return questions;
}

std::optional<SampleAnswers> answer_samples(SampleQuestions questions, const Model& model,
                                            const TrainOptions& options,
                                            const std::function<bool()>& go_on) try {
  fill_column(questions, &SampleAnswer::before, model, options.init_adapter, options, go_on);
  if (options.method == Method::Lora) {
    fill_column(questions, &SampleAnswer::after, model, options.output, options, go_on);
  } else {
    Reporter silent;
    fill_column(questions, &SampleAnswer::after, Model::open(options.output, silent), {}, options,
                go_on);
  }
  return std::move(questions.answers);
} catch (const Abandoned&) {
  return std::nullopt;
}

}  // namespace graft
