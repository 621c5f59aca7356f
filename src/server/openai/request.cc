#include "server/openai/request.h"

#include <charconv>
#include <limits>
#include <random>

#include "server/openai/fields.h"

namespace graft::server {
namespace {

constexpr Index kMaxTopLogprobs = 20;
constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 256;
constexpr std::size_t kMaxTemplateVariables = 256;
constexpr Index kUsualCompletionTokens = 16;

std::vector<TokenId> token_ids(Fields& fields, const std::string& name, const Json& list,
                               Index vocabulary) {
  if (!list.is_array()) fields.refuse(name, "must be a list of token ids");
  std::vector<TokenId> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() ||
        id.get<std::uint64_t>() >= static_cast<std::uint64_t>(vocabulary)) {
      fields.refuse(name, fmt::format("has {:.40}, which is no token id below {}", dump_json(id),
                                      vocabulary));
    }
    ids.push_back(id);
  }
  return ids;
}

SamplingOptions read_sampling(Fields& fields) {
  using Limits = std::numeric_limits<Index>;
  std::random_device entropy;
  const std::optional<Index> seed = fields.integer("seed", Limits::min(), Limits::max());
  SamplingOptions sampling{
      .temperature = fields.number("temperature", 1, 0, 100),
      .top_p = fields.number("top_p", 1, 0, 1),
      .top_k = std::max<Index>(fields.integer("top_k", -1, kUnlimited).value_or(0), 0),
      .seed = seed ? static_cast<std::uint64_t>(*seed) : std::uint64_t{entropy()} << 32 | entropy(),
      .min_p = fields.number("min_p", 0, 0, 1)};
  // Only the likeliest token is left.
  if (sampling.top_p == 0) sampling = {};
  return sampling;
}

LogitRules read_rules(Fields& fields, Index vocabulary) {
  const auto number = [&](const char* name, double fallback, double least, double most) {
    return static_cast<float>(fields.number(name, fallback, least, most));
  };
  LogitRules rules{.repetition_penalty = number("repetition_penalty", 1, 0.01, 100),
                   .presence_penalty = number("presence_penalty", 0, -2, 2),
                   .frequency_penalty = number("frequency_penalty", 0, -2, 2)};
  const Json* biases = fields.take("logit_bias");
  if (biases == nullptr) return rules;
  if (!biases->is_object()) fields.refuse("logit_bias", "must map token ids to numbers");
  for (const auto& [key, bias] : biases->get_ref<const Json::object_t&>()) {
    TokenId id = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0 || id >= vocabulary) {
      fields.refuse("logit_bias",
                    fmt::format("has '{:.40}', which is no token id below {}", key, vocabulary));
    }
    if (!bias.is_number() || std::abs(bias.get<double>()) > 100) {
      fields.refuse("logit_bias", "must have numbers from -100 to 100");
    }
    rules.bias[id] = bias;
  }
  return rules;
}

std::vector<std::string> read_stops(Fields& fields) {
  const Json* given = fields.take("stop");
  if (given == nullptr) return {};
  std::vector<std::string> stops;
  for (const Json& stop : given->is_array() ? *given : Json::array({*given})) {
    if (!stop.is_string() || stop.get_ref<const std::string&>().size() > kMaxStopBytes ||
        stops.size() == kMaxStops) {
      fields.refuse("stop", fmt::format("must be up to {} strings of up to {} bytes", kMaxStops,
                                        kMaxStopBytes));
    }
    if (!stop.get_ref<const std::string&>().empty()) stops.push_back(stop);
  }
  return stops;
}

void read_streaming(Fields& fields, AnswerRequest& request) {
  request.stream = fields.flag("stream");
  const Json* given = fields.take("stream_options");
  if (given == nullptr) return;
  if (!given->is_object() || !request.stream) {
    fields.refuse("stream_options", "must be an object, and needs `stream`");
  }
  Fields options(*given, "stream_options.");
  request.streams_usage = options.flag("include_usage");
  options.take("include_obfuscation");
  options.allow_only("continuous_usage_stats", "false");
  options.refuse_others();
}

void read_chat(Fields& fields, AnswerRequest& request) {
  request.conversation["messages"] = fields.required("messages");
  if (!request.conversation["messages"].is_array() || request.conversation["messages"].empty()) {
    fields.refuse("messages", "must be a list of at least one message");
  }
  if (const Json* tools = fields.take("tools")) request.conversation["tools"] = *tools;
  if (const Json* variables = fields.take("chat_template_kwargs")) {
    if (!variables->is_object() || variables->size() > kMaxTemplateVariables) {
      fields.refuse("chat_template_kwargs",
                    fmt::format("must be an object of up to {} keys", kMaxTemplateVariables));
    }
    request.conversation["chat_template_kwargs"] = *variables;
  }
  if (fields.take("reasoning_effort") != nullptr) {
    request.conversation["chat_template_kwargs"]["reasoning_effort"] =
        fields.text("reasoning_effort");
  }
  // AnswerFormat reads these.
  for (const char* name : {"tool_choice", "parallel_tool_calls", "response_format"})
    fields.take(name);

  const std::optional<Index> older = fields.integer("max_tokens", 1, kUnlimited);
  request.settings.sampling.max_tokens =
      fields.integer("max_completion_tokens", 1, kUnlimited).value_or(older.value_or(kUnlimited));
  const std::optional<Index> top = fields.integer("top_logprobs", 0, kMaxTopLogprobs);
  if (fields.flag("logprobs")) {
    request.settings.top_logprobs = top.value_or(0);
  } else if (top > 0) {
    fields.refuse("top_logprobs", "needs `logprobs`");
  }
  fields.allow_only("echo", "false");
  fields.allow_only("modalities", R"(["text"])");
  fields.allow_only("add_generation_prompt", "true");
}

std::vector<RawPrompt> read_prompts(Fields& fields, Index vocabulary) {
  const Json& given = fields.required("prompt");
  const bool is_one = !given.is_array() || given.empty() || given.front().is_number();
  if (!is_one && std::ssize(given) > kMaxAnswersPerRequest) {
    fields.refuse("prompt", fmt::format("may list up to {} prompts", kMaxAnswersPerRequest));
  }
  std::vector<RawPrompt> prompts;
  for (const Json& prompt : is_one ? std::span(&given, 1) : given.get_ref<const Json::array_t&>()) {
    if (prompt.is_string()) {
      prompts.push_back({prompt.get<std::string>()});
    } else if (prompt.is_array()) {
      prompts.push_back({std::nullopt, token_ids(fields, "prompt", prompt, vocabulary)});
    } else {
      fields.refuse("prompt", "must be text, token ids, or a list of either");
    }
  }
  return prompts;
}

void read_completion(Fields& fields, AnswerRequest& request, Index vocabulary) {
  GenerationSettings& settings = request.settings;
  settings.raw = true;
  request.prompts = read_prompts(fields, vocabulary);
  request.echo = fields.flag("echo");
  settings.sampling.max_tokens =
      fields.integer("max_tokens", 0, kUnlimited).value_or(kUsualCompletionTokens);
  settings.top_logprobs = fields.integer("logprobs", 0, kMaxTopLogprobs);
  settings.scores_prompt = request.echo && settings.top_logprobs;
  fields.allow_only("best_of", std::to_string(request.n));
  fields.allow_only("suffix", R"("")");
}

}  // namespace

AnswerRequest read_request(Api api, const Json& body, Index vocabulary) {
  Fields fields(body);
  AnswerRequest request{.api = api,
                        .model = fields.text("model"),
                        .n = fields.integer("n", 1, kMaxAnswersPerRequest).value_or(1),
                        .settings = {.sampling = read_sampling(fields),
                                     .rules = read_rules(fields, vocabulary),
                                     .stop_strings = read_stops(fields),
                                     .ignores_end_tokens = fields.flag("ignore_eos")},
                        .returns_token_ids = fields.flag("return_token_ids")};
  if (const Json* ids = fields.take("stop_token_ids")) {
    if (ids->size() > kMaxStops)
      fields.refuse("stop_token_ids", fmt::format("may list up to {}", kMaxStops));
    request.settings.stop_tokens = token_ids(fields, "stop_token_ids", *ids, vocabulary);
  }
  read_streaming(fields, request);
  if (api == Api::Chat) {
    read_chat(fields, request);
  } else {
    read_completion(fields, request, vocabulary);
  }
  if (request.answers() > kMaxAnswersPerRequest) {
    fields.refuse("n", fmt::format("times the prompts may be up to {}", kMaxAnswersPerRequest));
  }
  // None of these can change an answer.
  for (const char* name : {"user", "metadata", "store", "service_tier", "safety_identifier",
                           "prompt_cache_key", "prompt_cache_retention", "prediction"}) {
    fields.take(name);
  }
  fields.allow_only("min_tokens", "0");
  fields.allow_only("skip_special_tokens", "true");
  fields.refuse_others();
  return request;
}

}  // namespace graft::server
