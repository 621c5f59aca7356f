#include "native/session.h"

#include "api/export_facts.h"
#include "api/internals.h"
#include "api/row_answers.h"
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

GenerateCallbacks until_stopped(const Channel& channel) {
  return {.before_pass = [&channel] {
    if (channel.stopped()) throw Interrupted();
  }};
}

}  // namespace

void Session::open(Channel& channel, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  config::EngineCommand given;
  config::Schema schema;
  given.declare_model(schema);
  given.declare_engine(schema);
  set_keywords(schema, keywords, relay_);
  options_ = given.engine;
  model_ = Model::open(given.model, relay_, given.model_options);
  if (!given.adapter.empty()) options_.adapter = Adapter::open(given.adapter, *model_, relay_);
  options_.adapter = adapter_in_use(*model_, options_.adapter, relay_);
}

void Session::close() {
  policies_.clear();
  engine_.reset();
  options_.adapter.reset();
  model_.reset();
}

Engine& Session::base_engine() {
  return engine_ ? *engine_ : engine_.emplace(model_.value(), options_, relay_);
}

std::string Session::with_engine(const std::function<Json(Engine&)>& work) {
  return dump_json(work(selected_ == 0 ? base_engine() : policy(selected_)));
}

void Session::stream(Channel& channel, const std::string& prompt, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  const SamplingOptions sampling = sampling_options(keywords, relay_);
  GenerateCallbacks callbacks = until_stopped(channel);
  callbacks.on_text = [&](std::size_t /*prompt*/, std::string_view text) {
    channel.post(Json::array({"text", text}));
    return true;
  };
  with_engine([&](Engine& engine) {
    const Prompt tokens = read_prompt(engine, prompt);
    const bool ended = engine.generate({&tokens, 1}, sampling, callbacks).front().reached_end;
    if (!ended && !keywords.contains("max_tokens")) {
      relay_.warning(format_message("the answer ended at a length limit; see @max-tokens"));
    }
    return Json();
  });
}

std::string Session::answer_rows(Channel& channel, const Data& rows, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  SamplingOptions sampling;
  DataOptions data;
  config::Schema schema;
  config::add_row_options(schema, data);
  config::add_sampling_options(schema, sampling);
  config::add_logprobs(schema, sampling);
  set_keywords(schema, keywords, relay_);
  config::warn_of_unused(schema, sampling, relay_);
  rows.put_in(data);
  return with_engine([&](Engine& engine) {
    const std::vector<Prompt> prompts = engine.read_prompts(data);
    Json answers = Json::array();
    GenerateCallbacks callbacks = until_stopped(channel);
    callbacks.on_completion = [&](std::size_t index, const Completion& answer) {
      answers.push_back(Json{{"text", answer.text},
                             {"token_ids", answer.token_ids},
                             {"logprobs", sampling.logprobs ? Json(answer.logprobs) : Json()},
                             {"reached_end", answer.reached_end},
                             {"row", answer.row},
                             {"error", answer.error.empty() ? Json() : Json(answer.error)}});
      relay_.progress("Answering", static_cast<double>(index + 1),
                      static_cast<double>(prompts.size()), "");
    };
    report_unfinished_rows(prompts, engine.generate(prompts, sampling, callbacks), relay_);
    return answers;
  });
}

std::string Session::evaluate(Channel& channel, const Data& data, const Keywords& keywords,
                              bool logprobs) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  EvalOptions options;
  config::Schema schema;
  config::add_eval_options(schema, options);
  set_keywords(schema, keywords, relay_);
  data.put_in(options.data);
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

std::string Session::write(Channel& channel, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  ExportOptions options = {.adapter = options_.adapter,
                           .chat = options_.chat,
                           .threads = options_.runtime.threads,
                           .go_on = [&] { return !channel.stopped(); }};
  config::Schema schema;
  config::add_export_options(schema, options);
  set_keywords(schema, keywords, relay_);
  if (options_.runtime.quantize != Quantize::None) {
    relay_.warning(format_message(
        "an export starts from the model's files, not from what @quantize made of them"));
  }
  const std::optional<ExportResult> result = export_model(model_.value(), options, relay_);
  if (!result) throw Interrupted();
  return dump_json(export_facts(options, *result));
}

GgufView Session::view(Channel& channel, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  ExportOptions options;
  config::Schema schema;
  config::add_export_options(schema, options);
  set_keywords(schema, keywords, relay_);
  if (options_.adapter) {
    fail_input(
        "a view cannot hold an adapter; open the base model alone, or export(PATH, \"gguf\") and "
        "open that");
  }
  return {model_.value(), relay_, options.recompute.value_or(Recompute::AsConverted)};
}

}  // namespace graft::python
