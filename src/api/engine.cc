#include "graft/engine.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "api/internals.h"
#include "api/runtime.h"
#include "api/text_front_end.h"
#include "base/json.h"
#include "infer/generator.h"
#include "infer/scoring.h"
#include "text/chat_messages.h"

namespace graft {
namespace {

constexpr Index kScoredTokensPerPass = 1024;
// The most that an answer may reason for, when it is judged.
constexpr Index kReasoningTokens = 4096;

std::optional<AdapterData> adapter_data(const EngineOptions& options, const Checkpoint& model) {
  if (!options.adapter) return std::nullopt;
  return adapter_for(*options.adapter, model);
}

// Half of what the weights leave, since activations need their share.
Index cache_budget(const Checkpoint& model, Backend& backend) {
  const Index available = backend.free_memory();
  // A GPU has them by now. Mapped files do not count as used.
  if (backend.transfers() != nullptr) return available / 2;
  return std::max((available - model.weight_bytes()) / 2, available / 8);
}

// Whether what has been said so far, without reasoning, may yet become `expected`.
bool may_become(std::string_view text, std::string_view expected) {
  const std::string_view answer = final_answer(text);
  return expected.starts_with(answer) || kBeginReasoning.starts_with(answer) ||
         (text.find(kBeginReasoning) != std::string_view::npos &&
          text.find(kEndReasoning) == std::string_view::npos);
}

}  // namespace

class Engine::State {
 public:
  State(const Model& model, const EngineOptions& options, Reporter& reporter)
      : model_(model),
        options_(options),
        reporter_(reporter),
        adapter_(adapter_data(options, Internals::of(model).checkpoint)),
        checkpoint_(prepare_model(Internals::of(model).checkpoint, options.runtime, reporter)),
        backend_(make_inference_backend(options.runtime, checkpoint_, reporter)),
        weights_(Weights::load(checkpoint_, adapter_ ? &*adapter_ : nullptr, *backend_)),
        decoder_(checkpoint_.spec(), weights_, *backend_),
        generator_(checkpoint_.spec(), decoder_, *backend_, cache_budget(checkpoint_, *backend_)),
        text_(Usage::load(model.path(),
                          options.adapter ? Internals::of(*options.adapter).folder : Path(),
                          options.chat),
              checkpoint_.spec(), reporter) {
    if (backend_->transfers() != nullptr) reporter.notice("Running on " + backend_->description());
    const auto in_blocks = [](const auto& entry) {
      return is_quantized(entry.first) && is_self_contained(entry.first);
    };
    if (options.runtime.precision == Precision::Int8 &&
        std::ranges::none_of(checkpoint_.type_counts(), in_blocks)) {
      reporter.warning("--precision int8 has no effect, since no weight is of a GGUF block type");
    }
  }

  TextFrontEnd& text() { return text_; }
  int threads() const { return thread_count(options_.runtime); }

  std::vector<Completion> generate(std::span<const Prompt> prompts, const SamplingOptions& sampling,
                                   const GenerateCallbacks& callbacks) {
    std::vector<Generator::PromptTokens> tokens;
    for (const Prompt& prompt : prompts) tokens.emplace_back(prompt.token_ids);
    const bool has_text = text_.has_tokenizer();
    const bool all_raw = std::ranges::all_of(prompts, &Prompt::raw);
    const std::vector<TokenId> raw_ends = end_tokens(true);
    const std::vector<TokenId> chat_ends = all_raw ? raw_ends : end_tokens(false);

    std::vector<Completion> completions(prompts.size());
    std::vector<bool> finished(prompts.size());
    std::map<std::size_t, AnswerStream> streams;
    std::size_t reported = 0;
    const auto on_token = [&](std::size_t index, TokenId token, bool last) {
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
      for (; reported < prompts.size() && finished[reported]; ++reported) {
        if (callbacks.on_completion) callbacks.on_completion(reported, completions[reported]);
      }
      return false;
    };
    generator_.generate(tokens, sampling, on_token, [&] {
      if (callbacks.before_pass) callbacks.before_pass();
    });
    return completions;
  }

  Evaluation evaluate(const EvalOptions& options) {
    const Dataset data = text_.load(options.data, threads(), options.exact_match);
    const RowList rows = all_rows(data);
    Evaluation result = {.rows = data.rows(), .target_tokens = total_size(data, rows).targets};
    // Before the scoring, since it refuses rows that ask nothing.
    if (options.exact_match) result.exact_match = exact_match(data);
    std::int64_t done = 0;
    std::int64_t reported = 0;
    std::vector<float> of_file_row;
    const auto report_until = [&](std::int64_t file_row) {
      for (; reported < file_row; ++reported, of_file_row.clear()) {
        if (options.on_row) options.on_row(of_file_row);
      }
    };
    const Index pass_tokens = std::max(kScoredTokensPerPass, backend_->grain().pass_tokens);
    result.loss = score_rows(decoder_, data, rows, pass_tokens, [&](std::span<const float> row) {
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
    if (!text_.has_tokenizer()) return configured_end_tokens(checkpoint_);
    if (raw) return text_.chat().assets().end_tokens;
    return {text_.chat().stop_tokens().begin(), text_.chat().stop_tokens().end()};
  }

  AnswerStream& stream_of(std::map<std::size_t, AnswerStream>& streams, std::size_t index,
                          const Prompt& prompt) {
    if (const auto found = streams.find(index); found != streams.end()) return found->second;
    return streams.emplace(index, answer_stream(text_.chat(), prompt.token_ids, prompt.raw))
        .first->second;
  }

  // Whether the model may end reasoning that its prompt began, so that any text may be reasoning.
  bool may_reason() {
    return text_.chat().channels() || text_.chat().assets().tokenizer.find(kEndReasoning) ||
           text_.chat().assets().tokenizer.find(kEndThought) ||
           std::ranges::any_of(text_.chat().templates(), [](const auto& named) {
             return named.second.find("think>") != std::string::npos;
           });
  }

  double exact_match(const Dataset& data) {
    std::vector<Prompt> prompts;
    std::vector<std::string> expected;
    std::size_t longest = 0;
    for (std::int64_t row = 0; row < data.rows(); ++row) {
      Question question = data.question(row);
      if (!question.answer) fail_input("--exact-match needs an answer in row {}", row + 1);
      longest = std::max(longest, question.answer->size());
      expected.push_back(std::move(*question.answer));
      prompts.push_back({std::move(question.prompt), question.raw});
    }
    const bool reasons = may_reason();
    std::vector<std::string> said(prompts.size());
    double matches = 0;
    GenerateCallbacks callbacks;
    // An answer that has gone wrong need not be finished.
    callbacks.on_text = [&](std::size_t row, std::string_view piece) {
      return reasons || may_become(said[row] += piece, expected[row]);
    };
    callbacks.on_completion = [&](std::size_t row, const Completion& completion) {
      matches += completion.reached_end && final_answer(completion.text) == expected[row] ? 1 : 0;
      reporter_.progress("Answering", static_cast<double>(row + 1),
                         static_cast<double>(prompts.size()), "");
    };
    // A token is at least a byte.
    const Index spare = reasons ? kReasoningTokens : SamplingOptions().max_tokens;
    generate(prompts, {.max_tokens = static_cast<Index>(longest) + spare}, callbacks);
    return matches / static_cast<double>(prompts.size());
  }

  Model model_;
  EngineOptions options_;
  Reporter& reporter_;
  std::optional<AdapterData> adapter_;
  Checkpoint checkpoint_;
  std::unique_ptr<Backend> backend_;
  Weights weights_;
  Decoder decoder_;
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
  return {chat.encode_prompt(conversation), chat.is_raw()};
}

Prompt Engine::raw_prompt(std::string_view text) {
  state_->text().warn_if_chat_options("--raw");
  return {state_->text().chat().encode_raw_prompt(text), true};
}

std::vector<Prompt> Engine::read_prompts(const DataOptions& data) {
  std::vector<Prompt> prompts;
  for (Question& question : state_->text().questions(data, state_->threads())) {
    prompts.push_back({std::move(question.prompt), question.raw});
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
