#include "api/samples.h"

#include <algorithm>

#include "api/internals.h"
#include "backend/precision.h"
#include "generate/generator.h"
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

using Column = std::string SampleAnswer::*;

void fill_column(SampleQuestions& questions, Column column, ModelRuntime& runtime,
                 const ActiveAdapter& adapter, const std::function<bool()>& go_on) {
  const ChatFormat& chat = questions.chat.value();
  const std::int64_t tokens = std::min(kLongestSampleAnswer, 2 * questions.longest_answer + 16);
  std::deque<GenerationSettings> settings;
  std::vector<GenerationRequest> requests;
  for (const Prompt& prompt : questions.prompts) {
    settings.push_back({.sampling = {tokens},
                        .end_tokens = end_tokens_of(chat, prompt.raw),
                        .raw = prompt.raw,
                        .chat = &chat});
    requests.push_back({prompt.token_ids, &settings.back()});
  }
  const auto on_event = [&](const AnswerEvent& event) {
    (questions.answers.rows[event.answer].*column += event.text) +=
        event.finish == Finish::Length ? kCutShort : "";
    return true;
  };
  Generator(runtime).generate(requests, adapter, on_event, [&] {
    if (!go_on()) throw Abandoned();
  });
}

SampleAnswers answer_with(SampleQuestions& questions, Reporter& reporter,
                          FunctionRef<void()> fill_columns) try {
  if (!questions.prompts.empty()) {
    reporter.notice("Answering a few rows, for the report");
    fill_columns();
  }
  return std::move(questions.answers);
} catch (const Abandoned&) {
  return {.note = format_message("They were skipped. The same command with @resume adds them.")};
} catch (const std::exception& error) {
  reporter.warning(fmt::format("the report has no sample answers: {}", error.what()));
  return {.note = "There are none, since the model could not be run."};
}

AdapterData read_quietly(const Path& path, const Model& model) {
  Reporter silent;
  return adapter_for(Adapter::open(path, model, silent), Internals::of(model).model_weights);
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
    reporter.warning(format_message("@report-samples has no effect, since {}", why));
    return SampleQuestions{.answers = {.note = fmt::format("There are none, since {}.", why)}};
  };
  if (!source.chat) return none("the rows are token ids");
  if (!source.model_fits_one_rank) return none("the model is too large for one rank");
  SampleQuestions questions = pose_questions(*source.groups.data, source.groups.rows, wanted,
                                             source.chat->assets().tokenizer);
  questions.chat = source.chat;
  if (questions.prompts.empty()) return none("the rows' prompts are too long");
  questions.answers.note = source.are_held_out
                               ? "Greedy answers to validation rows."
                               : format_message(
                                     "Greedy answers to rows that it was trained on. With "
                                     "@eval-fraction or @eval-data they are new to it.");
  return questions;
}

SampleAnswers answer_in_place(SampleQuestions questions, ModelRuntime& runtime, const Model& model,
                              const TrainOptions& options, const std::function<bool()>& go_on,
                              Reporter& reporter) {
  return answer_with(questions, reporter, [&] {
    WeightSet& trained = runtime.base();
    fill_column(questions, &SampleAnswer::after, runtime, trained.active(), go_on);

    std::optional<AdapterData> first;
    if (!options.init_adapter.empty()) first = read_quietly(options.init_adapter, model);
    // LoRA can be left out of a batch, but whole modules have been trained in place.
    if (options.method == Method::Full || (first && !first->saved.empty())) {
      const TrainedTensors start(Internals::of(model).model_weights, first ? &*first : nullptr);
      trained.read([&](const TrainedTensor& tensor) {
        const bool is_lora = tensor.part == TensorPart::LoraA || tensor.part == TensorPart::LoraB;
        return (is_lora ? trained.tensors() : start).starting_values(tensor);
      });
    }
    if (first) first->saved.clear();
    const std::shared_ptr<WeightSet> lora = first ? runtime.add_adapter(*first, false) : nullptr;
    fill_column(questions, &SampleAnswer::before, runtime, lora ? lora->active() : ActiveAdapter(),
                go_on);
  });
}

SampleAnswers answer_from_files(SampleQuestions questions, const Model& model,
                                const TrainOptions& options, const std::function<bool()>& go_on,
                                Reporter& reporter) {
  return answer_with(questions, reporter, [&] {
    // The run has said all that there is to say about these files.
    Reporter silent;
    RuntimeOptions chosen = options.runtime;
    // As a user will run it, and as it was validated.
    if (is_8_bit(chosen.precision)) chosen.precision = Precision::Auto;
    auto runtime = ModelRuntime::open(Internals::of(model).model_weights, {}, chosen, silent);
    const auto fill = [&](Column column, const Path& adapter) {
      const auto own =
          adapter.empty() ? nullptr : runtime->add_adapter(read_quietly(adapter, model), false);
      fill_column(questions, column, *runtime, own ? own->active() : ActiveAdapter(), go_on);
    };
    fill(&SampleAnswer::before, options.init_adapter);
    if (options.method == Method::Lora) return fill(&SampleAnswer::after, options.output);
    runtime.reset();
    runtime = ModelRuntime::open(ModelWeights::open(options.output, silent), {}, chosen, silent);
    fill(&SampleAnswer::after, {});
  });
}

}  // namespace graft
