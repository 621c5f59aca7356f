#include "native/session.h"

#include "api/internals.h"
#include "base/json.h"
#include "cli/export_flags.h"
#include "cli/row_answers.h"
#include "platform/error.h"

namespace graft::python {
namespace {

Prompt read_prompt(Engine& engine, const std::string& text) {
  const Json prompt = parse_json(text, "the prompt");
  if (prompt.is_string()) return engine.raw_prompt(prompt.get<std::string>());
  std::vector<Message> messages;
  for (const Json& message : prompt)
    messages.push_back({message.at("role"), message.at("content")});
  return engine.chat_prompt(messages);
}

/// Between two passes the engine stays fit for the next call.
struct StoppedBetweenPasses {};

GenerateCallbacks until_stopped(const Channel& channel) {
  return {.before_pass = [&channel] {
    if (channel.stopped()) throw StoppedBetweenPasses();
  }};
}

}  // namespace

void Session::open(Channel& channel, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  cli::EngineFlags given;
  cli::Flags flags("generate", "", std::move(words), relay_);
  cli::add_model_argument(flags, given.model);
  given.add_adapter(flags);
  given.add_options(flags);
  flags.parse();
  options_ = given.options;
  model_ = Model::open(given.model, relay_, given.model_options);
  if (!given.adapter.empty()) options_.adapter = Adapter::open(given.adapter, *model_, relay_);
  options_.adapter = adapter_in_use(*model_, options_.adapter, relay_);
}

void Session::close() {
  engine_.reset();
  options_.adapter.reset();
  model_.reset();
}

std::string Session::with_engine(const std::function<Json(Engine&)>& work) try {
  if (!engine_) engine_.emplace(model_.value(), options_, relay_);
  return dump_json(work(*engine_));
} catch (const InputError&) {
  throw;
} catch (const StoppedBetweenPasses&) {
  throw Interrupted();
} catch (...) {
  // It may have been left in the middle of a pass.
  engine_.reset();
  throw;
}

void Session::stream(Channel& channel, const std::string& prompt, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  SamplingOptions sampling;
  cli::Flags flags("generate", "", std::move(words), relay_);
  cli::add_sampling_flags(flags, sampling);
  flags.parse();
  cli::check_sampling_flags(flags, sampling, relay_);
  GenerateCallbacks callbacks = until_stopped(channel);
  callbacks.on_text = [&](std::size_t /*prompt*/, std::string_view text) {
    channel.post(Json::array({"text", text}));
    return true;
  };
  with_engine([&](Engine& engine) {
    const Prompt tokens = read_prompt(engine, prompt);
    const bool ended = engine.generate({&tokens, 1}, sampling, callbacks).front().reached_end;
    if (!ended && !flags.given("--max-tokens")) {
      relay_.warning("the answer ended at a length limit; see --max-tokens");
    }
    return Json();
  });
}

std::string Session::answer_rows(Channel& channel, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  SamplingOptions sampling;
  DataOptions data;
  cli::Flags flags("generate", "", std::move(words), relay_);
  cli::add_data_argument(flags, data);
  cli::add_row_flags(flags, data);
  cli::add_sampling_flags(flags, sampling);
  flags.parse();
  cli::check_sampling_flags(flags, sampling, relay_);
  return with_engine([&](Engine& engine) {
    const std::vector<Prompt> prompts = engine.read_prompts(data);
    Json answers = Json::array();
    GenerateCallbacks callbacks = until_stopped(channel);
    callbacks.on_completion = [&](std::size_t index, const Completion& answer) {
      answers.push_back(Json{{"text", answer.text},
                             {"token_ids", answer.token_ids},
                             {"reached_end", answer.reached_end},
                             {"row", answer.row},
                             {"error", answer.error.empty() ? Json() : Json(answer.error)}});
      relay_.progress("Answering", static_cast<double>(index + 1),
                      static_cast<double>(prompts.size()), "");
    };
    cli::report_unfinished_rows(prompts, engine.generate(prompts, sampling, callbacks), relay_);
    return answers;
  });
}

std::string Session::evaluate(Channel& channel, Words words, bool logprobs) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  EvalOptions options;
  cli::Flags flags("eval", "", std::move(words), relay_);
  cli::add_data_argument(flags, options.data);
  cli::add_row_flags(flags, options.data);
  cli::add_max_length_flag(flags, options.data);
  flags.add("--exact-match", options.exact_match, "");
  flags.parse();
  Json rows;
  if (logprobs) {
    options.on_row = [&](std::span<const float> row) {
      rows.push_back(std::vector(row.begin(), row.end()));
    };
  }
  return with_engine([&](Engine& engine) {
    const Evaluation result = engine.evaluate(options);
    return Json{{"loss", result.loss},
                {"rows", result.rows},
                {"target_tokens", result.target_tokens},
                {"dropped_rows", result.dropped_rows},
                {"cut_rows", result.cut_rows},
                {"exact_match", result.exact_match ? Json(*result.exact_match) : Json()},
                {"logprobs", rows}};
  });
}

std::string Session::write(Channel& channel, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  ExportOptions options = {.adapter = options_.adapter,
                           .chat = options_.chat,
                           .threads = options_.runtime.threads,
                           .go_on = [&] { return !channel.stopped(); }};
  cli::Flags flags("export", "", std::move(words), relay_);
  cli::add_export_flags(flags, options);
  flags.parse();
  if (options_.runtime.quantize != Quantize::None) {
    relay_.warning(
        "an export starts from the model's files, not from what --quantize made of them");
  }
  const std::optional<ExportResult> result = export_model(model_.value(), options, relay_);
  if (!result) throw Interrupted();
  return cli::export_as_json(options, *result);
}

GgufView Session::view(Channel& channel, Words words) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  std::optional<Recompute> recompute;
  cli::Flags flags("export", "", std::move(words), relay_);
  cli::add_converter_recompute_flag(flags, recompute);
  flags.parse();
  if (options_.adapter) {
    fail_input(
        "a view cannot hold an adapter; open the base model alone, or export(PATH, \"gguf\") and "
        "open that");
  }
  return {model_.value(), relay_, recompute.value_or(Recompute::AsConverted)};
}

}  // namespace graft::python
