#include "server/openai/sampling_choices.h"

#include "base/error.h"
#include "base/paths.h"
#include "formats/gguf.h"
#include "server/http/connection.h"
#include "server/openai/fields.h"

namespace graft::server {
namespace {

// Under generation_config.json's names.
Json sampling_of(const Gguf& file) {
  Json settings = Json::object();
  for (const auto& [name, key] : {std::pair{"temperature", "general.sampling.temp"},
                                  {"top_p", "general.sampling.top_p"},
                                  {"top_k", "general.sampling.top_k"},
                                  {"min_p", "general.sampling.min_p"},
                                  {"repetition_penalty", "general.sampling.penalty_repeat"}}) {
    if (file.has(key)) settings[name] = file.number(key);
  }
  return settings;
}

}  // namespace

SamplingChoices SamplingChoices::over(const SamplingChoices& defaults) const {
  const auto pick = [&](auto field) { return this->*field ? this->*field : defaults.*field; };
  return {pick(&SamplingChoices::temperature),
          pick(&SamplingChoices::top_p),
          pick(&SamplingChoices::top_k),
          pick(&SamplingChoices::min_p),
          pick(&SamplingChoices::repetition_penalty),
          pick(&SamplingChoices::max_tokens)};
}

SamplingChoices read_sampling(Fields& fields) {
  return {.temperature = fields.number("temperature", 0, 100),
          .top_p = fields.number("top_p", 0, 1),
          .top_k = fields.integer("top_k", -1, kUnlimited),
          .min_p = fields.number("min_p", 0, 1),
          .repetition_penalty = fields.number("repetition_penalty", 0.01, 100)};
}

// The fields that vLLM takes. Like it, this does not read `do_sample`.
SamplingChoices read_sampling_defaults(const Path& model) {
  const bool is_gguf = is_gguf_file(model);
  const Path file = is_gguf ? model : model / "generation_config.json";
  if (!is_present(file)) return {};
  const Json settings = is_gguf ? sampling_of(Gguf::open(file)) : read_json_object(file);
  try {
    Fields fields(settings);
    SamplingChoices defaults = read_sampling(fields);
    defaults.max_tokens = fields.integer("max_new_tokens", 1, kUnlimited);
    return defaults;
  } catch (const HttpError& error) {
    fail_input("{}: {}", file.string(), error.what());
  }
}

}  // namespace graft::server
