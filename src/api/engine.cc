#include "api/engine_state.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "adapters/vocabulary.h"
#include "api/internals.h"
#include "base/json.h"
#include "config/groups.h"
#include "eval/exact_match.h"
#include "platform/error.h"

namespace graft {
namespace {

std::shared_ptr<LoadedModel> load_model(const Model& model, const EngineOptions& given,
                                        Reporter& reporter) {
  const EngineOptions options{runtime_for(model, given.runtime), given.chat,
                              adapter_in_use(model, given.adapter, reporter)};
  const ModelWeights& files = Internals::of(model).model_weights;
  std::optional<AdapterData> adapter;
  if (options.adapter) adapter = adapter_for(*options.adapter, files);
  auto runtime = ModelRuntime::open(model_for(adapter ? &*adapter : nullptr, files), adapter,
                                    options.runtime, reporter);

  if (runtime->backend().caps().has_own_memory)
    reporter.notice("Running on " + runtime->backend().description());
  const auto in_blocks = [](const auto& entry) {
    return is_quantized(entry.first) && is_self_contained(entry.first);
  };
  if (options.runtime.precision == Precision::Int8 &&
      std::ranges::none_of(runtime->model().type_counts(), in_blocks)) {
    reporter.warning(
        format_message("@precision=int8 has no effect, since no weight is of a GGUF block type"));
  }
  // NOLINTNEXTLINE(modernize-make-shared): it cannot brace-initialise an aggregate.
  return std::shared_ptr<LoadedModel>(
      new LoadedModel{model, options, reporter, std::move(runtime)});
}

}  // namespace

Engine::State::State(std::shared_ptr<LoadedModel> model, std::shared_ptr<WeightSet> own,
                     Usage usage)
    : loaded(std::move(model)),
      weights(std::move(own)),
      text(std::move(usage), weights->tensors().model().spec(), loaded->reporter) {}

Dataset Engine::State::load(const DataOptions& data, bool keep_questions) {
  Dataset rows = text.load(data, threads(), keep_questions);
  text.check_rows_are_whole(rows, data);
  return rows;
}

double Engine::State::score(const Dataset& data, StepPlan plan,
                            FunctionRef<void(std::span<const float>)> on_row) const {
  constexpr Index kMinBatchTokens = 1024;
  ModelRuntime& runtime = *loaded->runtime;
  plan.micro_batch_tokens = std::max(kMinBatchTokens, runtime.backend().caps().micro_batch_tokens);
  runtime.model().check_unchanged();
  return score_rows(runtime, weights->active(), Groups::by_file_row(data), plan, "Scoring",
                    loaded->reporter, [&](std::span<const float> row) {
                      runtime.model().check_unchanged();
                      on_row(row);
                    });
}

GenerationSettings Engine::State::settings_for(const SamplingOptions& sampling, bool raw) {
  const bool needs_text = !sampling.stop.empty() || !sampling.json_schema.empty();
  const ChatFormat* chat = needs_text || text.has_tokenizer() ? &text.chat() : nullptr;
  GenerationSettings settings{
      .sampling = sampling,
      .rules = {.repetition_penalty = static_cast<float>(sampling.repetition_penalty)},
      .end_tokens =
          chat != nullptr ? end_tokens_of(*chat, raw) : end_tokens_of(loaded->runtime->model()),
      .top_logprobs = sampling.logprobs ? std::optional<Index>(0) : std::nullopt,
      .raw = raw,
      .chat = chat};
  if (sampling.json_schema.empty()) return settings;
  if (!raw && text.chat().channels()) {
    fail_input("@json-schema does not work with a model that answers in channels");
  }
  settings.grammar = Grammar::json_schema(parse_json(sampling.json_schema, option("json-schema")));
  settings.token_index =
      token_index ? &*token_index : &token_index.emplace(text.chat().assets().tokenizer);
  return settings;
}

Engine::Engine(const Model& model, const EngineOptions& options, Reporter& reporter) {
  const std::shared_ptr<LoadedModel> loaded = load_model(model, options, reporter);
  state_ =
      std::make_unique<State>(loaded, std::shared_ptr<WeightSet>(loaded, &loaded->runtime->base()),
                              usage_of(model, loaded->options.adapter, options.chat));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

Prompt Engine::chat_prompt(std::span<const Message> messages) {
  Json conversation = {{"messages", Json::array()}};
  for (const Message& message : messages) {
    conversation["messages"].push_back({{"role", message.role}, {"content", message.content}});
  }
  const ChatFormat& chat = state_->text.chat();
  state_->text.note_unused_prompt_template();
  return {chat.encode_prompt(conversation), chat.is_raw()};
}

Prompt Engine::raw_prompt(std::string_view text) {
  state_->text.warn_if_chat_options(option("raw"));
  return {state_->text.chat().encode_raw_prompt(text), true};
}

std::vector<Prompt> Engine::read_prompts(const DataOptions& data) {
  std::vector<Prompt> prompts;
  const auto all = std::make_shared<Prompting>(Prompting{.options = data});
  // It may be kept for as long as the model.
  all->options.contents.reset();
  for (Question& question : state_->text.questions(data, state_->threads(), all->habits)) {
    prompts.push_back({std::move(question.prompt), question.raw, std::ssize(prompts) + 1,
                       std::move(question.error), question.is_blank, all});
  }
  return prompts;
}

std::vector<Completion> Engine::generate(std::span<const Prompt> prompts,
                                         const SamplingOptions& sampling,
                                         const GenerateCallbacks& callbacks) {
  config::check_sampling(sampling);
  if (std::ranges::count(sampling.stop, "") > 0) fail_input("@stop must not be empty");
  Generator& generator = state_->loaded->generator;
  std::vector<Completion> completions(prompts.size());
  std::vector<bool> finished(prompts.size(), true);
  std::map<bool, GenerationSettings> by_rawness;
  std::vector<GenerationRequest> requests;
  std::vector<std::size_t> asked;
  for (std::size_t index = 0; index < prompts.size(); ++index) {
    const Prompt& prompt = prompts[index];
    completions[index] = {.row = prompt.row, .error = prompt.error};
    // The generator would refuse all prompts for this row's sake.
    if (prompt.row > 0 && prompt.error.empty()) {
      completions[index].error = generator.obstacle(std::ssize(prompt.token_ids), sampling);
    }
    if (!completions[index].error.empty()) continue;
    if (!by_rawness.contains(prompt.raw))
      by_rawness[prompt.raw] = state_->settings_for(sampling, prompt.raw);
    requests.push_back({prompt.token_ids, &by_rawness[prompt.raw]});
    asked.push_back(index);
    finished[index] = false;
  }

  std::size_t reported = 0;
  const auto report_finished = [&] {
    for (; reported < prompts.size() && finished[reported]; ++reported) {
      if (callbacks.on_completion) callbacks.on_completion(reported, completions[reported]);
    }
  };
  const auto on_event = [&](const AnswerEvent& event) {
    const std::size_t index = asked[event.answer];
    Completion& completion = completions[index];
    completion.token_ids.push_back(event.token.value());
    if (event.scores) completion.logprobs.push_back(event.scores->chosen.logprob);
    completion.text += event.text;
    completion.reached_end = event.finish == Finish::Stop;
    const bool is_wanted =
        event.text.empty() || !callbacks.on_text || callbacks.on_text(index, event.text);
    if (is_wanted && event.finish == Finish::None) return true;
    finished[index] = true;
    report_finished();
    return false;
  };
  generator.generate(requests, state_->weights->active(), on_event, [&] {
    if (callbacks.before_pass) callbacks.before_pass();
  });
  report_finished();
  return completions;
}

Evaluation Engine::evaluate(const EvalOptions& options) {
  const Dataset data = state_->load(options.data, options.exact_match);
  Evaluation result = {.rows = data.rows(),
                       .target_tokens = total_size(data, all_rows(data)).targets,
                       .dropped_rows = data.counts().dropped,
                       .cut_rows = data.counts().cut};
  // Before the scoring, since it refuses rows that ask nothing.
  if (options.exact_match) {
    const ChatFormatSource chat = [this]() -> const ChatFormat& { return state_->text.chat(); };
    LoadedModel& loaded = *state_->loaded;
    result.exact_match =
        exact_match(data, chat, loaded.generator, state_->weights->active(), loaded.reporter);
  }
  result.loss =
      state_->score(data, {.pass = {.allows_int8_dots = true}}, [&](std::span<const float> row) {
        if (options.on_row) options.on_row(row);
      });
  if (!std::isfinite(result.loss)) {
    fail("the loss is not finite; the model's weights or its adapter's are damaged");
  }
  result.perplexity = std::exp(result.loss);
  return result;
}

}  // namespace graft
