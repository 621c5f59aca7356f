#include "api/samples.h"

#include <algorithm>

#include "backend/precision.h"
#include "platform/error.h"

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
  if (is_8_bit(chosen.runtime.precision)) chosen.runtime.precision = Precision::Auto;
  if (!adapter.empty()) chosen.adapter = Adapter::open(adapter, model, silent);
  GenerateCallbacks callbacks;
  callbacks.before_pass = [&] {
    if (!go_on()) throw Abandoned();
  };
  callbacks.on_completion = [&](std::size_t row, const Completion& answer) {
    questions.answers.rows[row].*column =
        answer.text + std::string(answer.reached_end ? "" : kCutShort);
  };
  const std::int64_t tokens = std::min(kLongestSampleAnswer, 2 * questions.longest_answer + 16);
  Engine(model, chosen, silent).generate(questions.prompts, {.max_tokens = tokens}, callbacks);
}

SampleQuestions pose_questions(const Dataset& data, std::span<const std::int64_t> rows,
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

}  // namespace

SampleQuestions choose_samples(const SampleSource& source, std::int64_t wanted,
                               Reporter& reporter) {
  const auto none = [&](std::string_view why) {
    reporter.warning(fmt::format("--report-samples has no effect, since {}", why));
    return SampleQuestions{.answers = {.note = fmt::format("There are none, since {}.", why)}};
  };
  if (source.tokenizer == nullptr) return none("the rows are token ids");
  if (!source.model_fits_one_rank) return none("the model is too large for one rank");
  SampleQuestions questions = pose_questions(source.data, source.rows, wanted, *source.tokenizer);
  if (questions.prompts.empty()) return none("the rows' prompts are too long");
  questions.answers.note = source.are_held_out
                               ? "Greedy answers to validation rows."
                               : "Greedy answers to rows that it was trained on. With "
                                 "--eval-fraction or --eval-data they are new to it.";
  return questions;
}

SampleAnswers answer_samples(SampleQuestions questions, const Model& model,
                             const TrainOptions& options, const std::function<bool()>& go_on,
                             Reporter& reporter) try {
  if (questions.prompts.empty()) return std::move(questions.answers);
  reporter.notice("Answering a few rows, for the report");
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
  return {.note = "They were skipped. The same command with --resume adds them."};
} catch (const std::exception& error) {
  reporter.warning(fmt::format("the report has no sample answers: {}", error.what()));
  return {.note = "There are none, since the model could not be run."};
}

}  // namespace graft
