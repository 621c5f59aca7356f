#include "server/openai/request.h"

#include <charconv>
#include <limits>

#include "fabric/protocol.h"
#include "server/openai/fields.h"

namespace graft::server {
namespace {

constexpr Index kMaxTopLogprobs = 20;
constexpr std::size_t kMaxStops = 64;
constexpr std::size_t kMaxStopBytes = 256;
constexpr std::size_t kMaxTemplateVariables = 256;
constexpr Index kUsualCompletionTokens = 16;

std::vector<TokenId> token_ids(Fields& fields, const std::string& name, const Json& list) {
  if (!list.is_array()) fields.refuse(name, "must be a list of token ids");
  std::vector<TokenId> ids;
  for (const Json& id : list) {
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() > std::numeric_limits<TokenId>::max()) {
      fields.refuse(name, fmt::format("has {:.40}, which is no token id", dump_json(id)));
    }
    ids.push_back(id);
  }
  return ids;
}

std::uint64_t read_seed(Fields& fields) {
  using Limits = std::numeric_limits<Index>;
  const std::optional<Index> seed = fields.integer("seed", Limits::min(), Limits::max());
  return seed ? static_cast<std::uint64_t>(*seed) : fabric::random_word();
}

// OpenAI's `safety_identifier` is the newer name of `user`.
Digest read_cache_scope(Fields& fields, const Digest& key) {
  if (fields.take("cache_salt") != nullptr && fields.text("cache_salt").empty()) {
    fields.refuse("cache_salt", "must not be empty");
  }
  Sha256 hasher;
  hasher.add_value(key);
  for (const char* name : {"cache_salt", "user", "safety_identifier"}) {
    const Json* value = fields.take(name);
    if (value == nullptr) continue;
    hasher.add_text(name);
    hasher.add_text(dump_json(*value));
    break;
  }
  return hasher.finish();
}

LogitRules read_rules(Fields& fields) {
  const auto penalty = [&](const char* name) {
    return static_cast<float>(fields.number(name, -2, 2).value_or(0));
  };
  LogitRules rules{.presence_penalty = penalty("presence_penalty"),
                   .frequency_penalty = penalty("frequency_penalty")};
  const Json* biases = fields.take("logit_bias");
  if (biases == nullptr) return rules;
  if (!biases->is_object()) fields.refuse("logit_bias", "must map token ids to numbers");
  for (const auto& [key, bias] : biases->get_ref<const Json::object_t&>()) {
    TokenId id = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end || id < 0) {
      fields.refuse("logit_bias", fmt::format("has '{:.40}', which is no token id", key));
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
  const std::optional<Index> newer = fields.integer("max_completion_tokens", 1, kUnlimited);
  request.sampling.max_tokens = newer ? newer : older;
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

std::vector<RawPrompt> read_prompts(Fields& fields) {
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
      prompts.push_back({std::nullopt, token_ids(fields, "prompt", prompt)});
    } else {
      fields.refuse("prompt", "must be text, token ids, or a list of either");
    }
  }
  return prompts;
}

void read_completion(Fields& fields, AnswerRequest& request) {
  GenerationSettings& settings = request.settings;
  settings.raw = true;
  request.prompts = read_prompts(fields);
  request.echo = fields.flag("echo");
  request.sampling.max_tokens = fields.integer("max_tokens", 0, kUnlimited);
  settings.top_logprobs = fields.integer("logprobs", 0, kMaxTopLogprobs);
  settings.scores_prompt = request.echo && settings.top_logprobs;
  fields.allow_only("best_of", std::to_string(request.n));
  fields.allow_only("suffix", R"("")");
}

}  // namespace

AnswerRequest read_request(Api api, const Json& body, const Digest& key) {
  Fields fields(body);
  AnswerRequest request{
      .api = api,
      .model = fields.text("model"),
      .n = fields.integer("n", 1, kMaxAnswersPerRequest).value_or(1),
      .settings = {.sampling = {.seed = read_seed(fields), .stop = read_stops(fields)},
                   .rules = read_rules(fields),

                   .ignores_end_tokens = fields.flag("ignore_eos"),
                   .cache_scope = read_cache_scope(fields, key)},
      .sampling = read_sampling(fields),
      .returns_token_ids = fields.flag("return_token_ids")};
  if (const Json* ids = fields.take("stop_token_ids")) {
    if (ids->size() > kMaxStops)
      fields.refuse("stop_token_ids", fmt::format("may list up to {}", kMaxStops));
    request.settings.stop_tokens = token_ids(fields, "stop_token_ids", *ids);
  }
  read_streaming(fields, request);
  if (api == Api::Chat) {
    read_chat(fields, request);
  } else {
    read_completion(fields, request);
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

GenerationSettings settings_with(const AnswerRequest& request, const SamplingChoices& defaults) {
  const SamplingChoices chosen = request.sampling.over(defaults);
  GenerationSettings settings = request.settings;
  SamplingOptions& sampling = settings.sampling;
  sampling.max_tokens = chosen.max_tokens.value_or(kUnlimited);
  if (request.api == Api::Completions && !request.sampling.max_tokens) {
    sampling.max_tokens = std::min(sampling.max_tokens, kUsualCompletionTokens);
  }
  settings.rules.repetition_penalty = static_cast<float>(chosen.repetition_penalty.value_or(1));
  // Only the most likely token is left.
  if (chosen.top_p == 0) return settings;
  sampling.temperature = chosen.temperature.value_or(1);
  sampling.top_p = chosen.top_p.value_or(1);
  sampling.top_k = std::max<Index>(chosen.top_k.value_or(0), 0);
  sampling.min_p = chosen.min_p.value_or(0);
  return settings;
}

}  // namespace graft::server
