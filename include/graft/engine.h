#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graft/model.h"
#include "graft/options.h"
#include "graft/sampling.h"

namespace graft {

struct EngineOptions {
  RuntimeOptions runtime;
  ChatOptions chat;
  std::optional<Adapter> adapter;
};

struct Message {
  /// "system", "user" or "assistant".
  std::string role;
  std::string content;
};

/// What a generation starts from.
struct Prompting;

struct Prompt {
  std::vector<std::int32_t> token_ids;
  /// The answer continues this text, and does not begin a turn of its own.
  bool raw = false;
  /// Its place in the data that `read_prompts` read, from 1. Otherwise 0.
  std::int64_t row = 0;
  /// Why that row has no prompt, if it has none.
  std::string error;
  /// The row is empty, which is no fault of the data.
  bool is_blank = false;
  /// How its data was prompted, which an adapter that learns from the answers has to remember.
  std::shared_ptr<const Prompting> prompting;
};

struct Completion {
  /// The new text, without the end token. Empty if the model has no tokenizer.
  std::string text;
  /// The new tokens, with the end token if one was reached.
  std::vector<std::int32_t> token_ids;
  /// False if a length limit cut the answer short, and not an end token or a stop text.
  bool reached_end = false;
  /// The prompt's.
  std::int64_t row = 0;
  /// Why a row has no answer: it is empty, bad or too long. Empty if it has one.
  std::string error;
  /// If asked for: the model's log-probability of each of `token_ids`, before any sampling option.
  std::vector<float> logprobs;

  /// "stop" or "length", as OpenAI's API says it. Empty beside an error.
  std::string_view finish_reason() const {
    if (!error.empty()) return {};
    return reached_end ? "stop" : "length";
  }
};

/// All are optional, and are called on the thread that generates.
struct GenerateCallbacks {
  /// Whole characters of a prompt's answer, as they come. Returning false ends that answer.
  std::function<bool(std::size_t prompt, std::string_view text)> on_text;
  /// Each finished answer, in the order of the prompts.
  std::function<void(std::size_t prompt, const Completion& completion)> on_completion;
  /// Before each step of prefill or decode. It may throw, to give up all answers.
  std::function<void()> before_pass;
};

struct EvalOptions {
  DataOptions data;
  /// Also compare each trained turn with the greedy answer to the messages before it.
  bool exact_match = false;
  /// If set, gets the log-probability of each trained token, for each row of the file in order. A
  /// row that was dropped or skipped has none.
  std::function<void(std::span<const float> logprobs)> on_row;
};

struct Evaluation {
  /// The mean over trained tokens.
  double loss = 0;
  double perplexity = 0;
  std::int64_t rows = 0;
  std::int64_t target_tokens = 0;
  /// The fraction of `rows` whose turns are all right.
  std::optional<double> exact_match;
  /// Rows of the data that were not scored, and that were scored only up to `max_length`.
  std::int64_t dropped_rows = 0;
  std::int64_t cut_rows = 0;
};

/// Runs a model, with or without an adapter. One thread uses it at a time.
class Engine {
 public:
  /// `reporter` must outlive the engine.
  Engine(const Model& model, const EngineOptions& options, Reporter& reporter);
  Engine(Engine&& other) noexcept;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  /// A conversation through the chat template, ready for the assistant's turn.
  Prompt chat_prompt(std::span<const Message> messages);
  /// Text as it is, with the begin token that the tokenizer adds.
  Prompt raw_prompt(std::string_view text);
  /// One prompt for each row of a data file, without the row's last answer. That of a bad or empty
  /// row has an error. Throws InputError if all are such.
  std::vector<Prompt> read_prompts(const DataOptions& data);

  /// Answers all the prompts, many at a time. A row that cannot be answered gets a completion with
  /// an error. Any other prompt that cannot throws InputError.
  std::vector<Completion> generate(std::span<const Prompt> prompts, const SamplingOptions& sampling,
                                   const GenerateCallbacks& callbacks = {});

  /// Throws InputError if a row is too long to be scored whole, unless `max_length` is given.
  Evaluation evaluate(const EvalOptions& options);

 private:
  friend class Policy;
  struct State;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace graft
