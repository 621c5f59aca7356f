#include "formats/sampling_defaults.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>

#include "base/json.h"
#include "base/paths.h"

namespace graft {
namespace {

constexpr std::string_view kTopK = "top_k";
constexpr std::array<std::pair<const char*, const char*>, 5> kSamplingKeys = {
    {{"temperature", "general.sampling.temp"},
     {"top_p", "general.sampling.top_p"},
     {"top_k", "general.sampling.top_k"},
     {"min_p", "general.sampling.min_p"},
     {"repetition_penalty", "general.sampling.penalty_repeat"}}};

std::int64_t as_int32(double value) {
  using Limits = std::numeric_limits<std::int32_t>;
  return static_cast<std::int64_t>(std::fmin(std::fmax(value, Limits::min()), Limits::max()));
}

}  // namespace

Json saved_sampling(const Gguf& file) {
  Json sampling = Json::object();
  for (const auto& [name, key] : kSamplingKeys) {
    if (!file.has(key)) continue;
    const double value = file.number(key);
    // The shortest decimal of the f32 is what its author wrote: 0.7, not 0.699999988.
    const std::string decimal = fmt::format("{}", static_cast<float>(value));
    sampling[name] =
        name == kTopK ? Json(as_int32(value)) : Json(std::strtod(decimal.c_str(), nullptr));
  }
  return sampling;
}

Json saved_sampling(const Path& model) {
  if (is_gguf_file(model)) return saved_sampling(Gguf::open(model));
  Json sampling = Json::object();
  if (model.empty() || !is_present(model / kGenerationFile)) return sampling;
  const Json config = read_json_object(model / kGenerationFile);
  const auto take = [&](const char* name) {
    if (Json value = config.value(name, Json()); !value.is_null())
      sampling[name] = std::move(value);
  };
  for (const auto& [name, key] : kSamplingKeys) take(name);
  take("max_new_tokens");
  take("do_sample");
  return sampling;
}

void set_gguf_sampling(const Json& sampling, GgufMetadata& metadata) {
  for (const auto& [name, key] : kSamplingKeys) {
    const Json value = sampling.value(name, Json());
    if (!value.is_number()) continue;
    const double number = value.get<double>();
    metadata[key] = name == kTopK ? GgufValue{.type = GgufType::I32, .integers = {as_int32(number)}}
                                  : GgufValue::f32(number);
  }
}

void set_folder_sampling(const Json& sampling, Json& config) {
  if (sampling.empty()) return;
  config.update(sampling);
  // With this mark, transformers may rebuild the settings from config.json.
  config.erase("_from_model_config");
  // Others write -1 for no limit, which transformers refuses.
  if (sampling.value("top_k", Json()) == -1) config["top_k"] = 0;
  // transformers ignores these without `do_sample`, and then refuses to save the model.
  const auto is_set = [&](const char* name) { return sampling.contains(name); };
  if (!is_set("do_sample") &&
      std::ranges::any_of(std::array{"temperature", "top_p", "top_k", "min_p"}, is_set)) {
    config["do_sample"] = config.value("temperature", Json()) != 0;
  }
}

}  // namespace graft
