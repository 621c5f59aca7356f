#include "server/openai/sampling_choices.h"

#include "formats/gguf.h"
#include "formats/sampling_defaults.h"
#include "platform/error.h"
#include "server/http/connection.h"
#include "server/openai/fields.h"

namespace graft::server {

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
  const Json settings = saved_sampling(model);
  try {
    Fields fields(settings);
    SamplingChoices defaults = read_sampling(fields);
    defaults.max_tokens = fields.integer("max_new_tokens", 1, kUnlimited);
    return defaults;
  } catch (const HttpError& error) {
    const Path file = is_gguf_file(model) ? model : model / kGenerationFile;
    fail_input("{}: {}", file.string(), error.what());
  }
}

}  // namespace graft::server
