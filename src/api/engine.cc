#include "graft/engine.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "adapters/vocabulary.h"
#include "api/exact_match.h"
#include "api/internals.h"
#include "api/runtime.h"
#include "api/text_front_end.h"
#include "base/json.h"
#include "eval/scoring.h"
#include "generate/generator.h"

namespace graft {
namespace {

constexpr Index kScoredTokensPerBatch = 1024;

std::optional<AdapterData> adapter_data(const EngineOptions& options, const ModelWeights& model) {
  if (!options.adapter) return std::nullopt;
  return adapter_for(*options.adapter, model);
}

// Half of what the weights leave, since activations need their share.
Index cache_budget(const ModelWeights& model, Backend& backend) {
  const Index available = backend.free_memory();
  // A GPU has them by now. Mapped files do not count as used.
  if (backend.caps().has_own_memory) return available / 2;
  return std::max((available - model.weight_bytes()) / 2, available / 8);
}

}  // namespace

class Engine::State {
 public:
  State(const Model& model, const EngineOptions& options, Reporter& reporter)
      : model_(model),
        options_(options),
        reporter_(reporter),
        adapter_(adapter_data(options, Internals::of(model).model_weights)),
        model_weights_(prepare_model(
            model_for(adapter_ ? &*adapter_ : nullptr, Internals::of(model).model_weights),
            options.runtime, reporter)),
        backend_(make_inference_backend(options.runtime, model_weights_, reporter)),
        weights_(Weights::load(model_weights_, adapter_ ? &*adapter_ : nullptr, *backend_)),
        decoder_(model_weights_.spec(), weights_, *backend_),
        cache_bytes_(cache_budget(model_weights_, *backend_)),
        cache_pages_(
            KvCache::costs(model_weights_.spec(), *backend_).pages_within(cache_bytes_, 1)),
        generator_(model_weights_.spec(), decoder_, *backend_, cache_bytes_),
        text_(usage_of(model, options.adapter, options.chat), model_weights_.spec(), reporter) {
    if (backend_->caps().has_own_memory) reporter.notice("Running on " + backend_->description());
    const auto in_blocks = [](const auto& entry) {
      return is_quantized(entry.first) && is_self_contained(entry.first);
    };
    if (options.runtime.precision == Precision::Int8 &&
        std::ranges::none_of(model_weights_.type_counts(), in_blocks)) {
      reporter.warning("--precision int8 has no effect, since no weight is of a GGUF block type");
    }
  }

  TextFrontEnd& text() { return text_; }
  int threads() const { return thread_count(options_.runtime); }

  std::vector<Completion> generate(std::span<const Prompt> prompts, const SamplingOptions& sampling,
                                   const GenerateCallbacks& callbacks) {
    std::vector<Completion> completions(prompts.size());
    std::vector<bool> finished(prompts.size());
    std::vector<Generator::PromptTokens> tokens;
    std::vector<std::size_t> asked;
    for (std::size_t index = 0; index < prompts.size(); ++index) {
      completions[index] = {.row = prompts[index].row, .error = obstacle(prompts[index], sampling)};
      finished[index] = !completions[index].error.empty();
      if (finished[index]) continue;
      tokens.emplace_back(prompts[index].token_ids);
      asked.push_back(index);
    }
    const bool has_text = text_.has_tokenizer();
    const bool all_raw = std::ranges::all_of(prompts, &Prompt::raw);
    const std::vector<TokenId> raw_ends = end_tokens(true);
    const std::vector<TokenId> chat_ends = all_raw ? raw_ends : end_tokens(false);

    std::map<std::size_t, AnswerStream> streams;
    std::size_t reported = 0;
    const auto report_finished = [&] {
      for (; reported < prompts.size() && finished[reported]; ++reported) {
        if (callbacks.on_completion) callbacks.on_completion(reported, completions[reported]);
      }
    };
    const auto on_token = [&](std::size_t sequence, TokenId token, bool last) {
      const std::size_t index = asked[sequence];
      const Prompt& prompt = prompts[index];
      Completion& completion = completions[index];
      completion.token_ids.push_back(token);
      completion.reached_end = std::ranges::count(prompt.raw ? raw_ends : chat_ends, token) > 0;
      bool goes_on = !last && !completion.reached_end;
      if (has_text) {
        AnswerStream& stream = stream_of(streams, index, prompt);
        std::string piece = completion.reached_end ? "" : stream.push(token);
        if (!goes_on) piece += stream.finish();
        completion.text += piece;
        if (!piece.empty() && callbacks.on_text && !callbacks.on_text(index, piece))
          goes_on = false;
      }
      if (goes_on) return true;
      streams.erase(index);
      finished[index] = true;
      report_finished();
      return false;
    };
    generator_.generate(tokens, sampling, on_token, [&] {
      if (callbacks.before_pass) callbacks.before_pass();
    });
    report_finished();
    return completions;
  }

  Evaluation evaluate(const EvalOptions& options) {
    const Dataset data = text_.load(options.data, threads(), options.exact_match);
    text_.check_rows_are_whole(data, options.data);
    const RowList rows = all_rows(data);
    Evaluation result = {.rows = data.rows(),
                         .target_tokens = total_size(data, rows).targets,
                         .dropped_rows = data.counts().dropped,
                         .cut_rows = data.counts().cut};
    // Before the scoring, since it refuses rows that ask nothing.
    if (options.exact_match) {
      const ChatFormatSource chat = [this]() -> const ChatFormat& { return text_.chat(); };
      result.exact_match = exact_match(data, chat, generator_, reporter_);
    }
    std::int64_t done = 0;
    std::int64_t reported = 0;
    std::vector<float> of_file_row;
    const auto report_until = [&](std::int64_t file_row) {
      for (; reported < file_row; ++reported, of_file_row.clear()) {
        if (options.on_row) options.on_row(of_file_row);
      }
    };
    const Index micro_batch_tokens =
        std::max(kScoredTokensPerBatch, backend_->caps().micro_batch_tokens);
    result.loss =
        score_rows(decoder_, data, rows, micro_batch_tokens, [&](std::span<const float> row) {
          report_until(data.file_row(done++));
          of_file_row.insert(of_file_row.end(), row.begin(), row.end());
          reporter_.progress("Scoring", static_cast<double>(done), static_cast<double>(rows.size()),
                             "");
        });
    report_until(data.file_rows());
    if (!std::isfinite(result.loss)) {
      fail("the loss is not finite; the model's weights or its adapter's are damaged");
    }
    result.perplexity = std::exp(result.loss);
    return result;
  }

 private:
  std::vector<TokenId> end_tokens(bool raw) {
    if (!text_.has_tokenizer()) return configured_end_tokens(model_weights_);
    if (raw) return text_.chat().assets().end_tokens;
    return {text_.chat().stop_tokens().begin(), text_.chat().stop_tokens().end()};
  }

  AnswerStream& stream_of(std::map<std::size_t, AnswerStream>& streams, std::size_t index,
                          const Prompt& prompt) {
    if (const auto found = streams.find(index); found != streams.end()) return found->second;
    return streams.emplace(index, answer_stream(text_.chat(), prompt.token_ids, prompt.raw))
        .first->second;
  }

  /// Why a row cannot be answered, or nothing. The generator would refuse all prompts for it.
  std::string obstacle(const Prompt& prompt, const SamplingOptions& sampling) const {
    if (prompt.row == 0 || !prompt.error.empty()) return prompt.error;
    const Index length = std::ssize(prompt.token_ids);
    const Index positions = model_weights_.spec().max_positions;
    if (length > positions) {
      return fmt::format(
          "the prompt has {} tokens, but the model has only {} positions; shorten it", length,
          positions);
    }
    const Index needed = length + std::min(sampling.max_tokens, positions + 1 - length);
    // If the answer alone does not fit, the fault is not the row's.
    if (pages_for(needed) <= cache_pages_ || pages_for(needed - length + 1) > cache_pages_)
      return {};
    return fmt::format(
        "the prompt and its answer need {} tokens of KV cache, and memory is free for {}; shorten "
        "it "
        "or lower --max-tokens",
        needed, cache_pages_ * kPageTokens);
  }

  Model model_;
  EngineOptions options_;
  Reporter& reporter_;
  std::optional<AdapterData> adapter_;
  ModelWeights model_weights_;
  std::unique_ptr<Backend> backend_;
  Weights weights_;
  Decoder decoder_;
  Index cache_bytes_;
  Index cache_pages_;
  Generator generator_;
  TextFrontEnd text_;
};

Engine::Engine(const Model& model, const EngineOptions& options, Reporter& reporter)
    : state_(
          std::make_unique<State>(model,
                                  EngineOptions{runtime_for(model, options.runtime), options.chat,
                                                adapter_in_use(model, options.adapter, reporter)},
                                  reporter)) {}
Engine::Engine(Engine&& other) noexcept = default;
Engine& Engine::operator=(Engine&& other) noexcept = default;
Engine::~Engine() = default;

Prompt Engine::chat_prompt(std::span<const Message> messages) {
  Json conversation = {{"messages", Json::array()}};
  for (const Message& message : messages) {
    conversation["messages"].push_back({{"role", message.role}, {"content", message.content}});
  }
  const ChatFormat& chat = state_->text().chat();
  state_->text().note_unused_prompt_template();
  return {chat.encode_prompt(conversation), chat.is_raw()};
}

Prompt Engine::raw_prompt(std::string_view text) {
  state_->text().warn_if_chat_options("--raw");
  return {state_->text().chat().encode_raw_prompt(text), true};
}

std::vector<Prompt> Engine::read_prompts(const DataOptions& data) {
  std::vector<Prompt> prompts;
  for (Question& question : state_->text().questions(data, state_->threads())) {
    prompts.push_back({std::move(question.prompt), question.raw, std::ssize(prompts) + 1,
                       std::move(question.error), question.is_blank});
  }
  return prompts;
}

std::vector<Completion> Engine::generate(std::span<const Prompt> prompts,
                                         const SamplingOptions& sampling,
                                         const GenerateCallbacks& callbacks) {
  return state_->generate(prompts, sampling, callbacks);
}

Evaluation Engine::evaluate(const EvalOptions& options) { return state_->evaluate(options); }

}  // namespace graft
