// Each step rounds to f32 where transformers' does: an angle is a frequency times a position in
// the thousands, so the frequency's last bit shows in the result.
#include "families/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace graft {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

constexpr float f32(double value) { return static_cast<float>(value); }

// PyTorch divides a number by a tensor as a product with the reciprocal.
float divide(double number, float tensor) { return (1 / tensor) * f32(number); }

// For each pair of columns, the positions in which it turns by one radian.
std::vector<float> periods(double theta, Index head_size) {
  std::vector<float> result;
  for (Index column = 0; column < head_size; column += 2) {
    const float exponent = static_cast<float>(column) / static_cast<float>(head_size);
    result.push_back(f32(std::pow(double{f32(theta)}, double{exponent})));
  }
  return result;
}

// Long wavelengths are stretched by `factor`, short ones stay, and those between are blended.
void scale_llama3(const Config& settings, double trained_length, RopeSpec& rope) {
  const float factor = f32(settings.positive("factor"));
  const double low = settings.positive("low_freq_factor");
  const double high = settings.positive("high_freq_factor");
  if (high < low) settings.refuse("high_freq_factor", "but must not be below 'low_freq_factor'");
  for (float& frequency : rope.frequencies) {
    const float wavelength = divide(kTurn, frequency);
    if (wavelength > f32(trained_length / low)) {
      frequency /= factor;
    } else if (wavelength >= f32(trained_length / high)) {
      const float kept = (divide(trained_length, wavelength) - f32(low)) / f32(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

double yarn_magnitude(const Config& settings, double factor) {
  const auto grown = [&](double rate) {
    return factor > 1 ? 0.1 * rate * std::log(factor) + 1 : 1;
  };
  if (settings.has("attention_factor")) return settings.positive("attention_factor");
  if (settings.is_set("mscale") && settings.is_set("mscale_all_dim")) {
    return grown(settings.positive("mscale")) / grown(settings.positive("mscale_all_dim"));
  }
  return grown(1);
}

// The same idea, with the blend linear in the column and the attention sharpened.
void scale_yarn(const Config& settings, double theta, double trained_length, RopeSpec& rope) {
  const Index head_size = 2 * std::ssize(rope.frequencies);
  const double factor = settings.positive("factor", rope.max_positions / trained_length);
  const auto pair_that_turns = [&](std::string_view key, double fallback) {
    const double turns = settings.is_set(key) ? settings.positive(key) : fallback;
    return head_size * std::log(trained_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns("beta_fast", 32);
  double last = pair_that_turns("beta_slow", 1);
  if (settings.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min<double>(last, head_size - 1);
  if (first == last) last += 0.001;

  const std::vector<float> period = periods(theta, head_size);
  for (std::size_t pair = 0; pair < period.size(); ++pair) {
    const float ramp = (static_cast<float>(pair) - f32(first)) / f32(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    float& frequency = rope.frequencies[pair];
    frequency = 1 / (f32(factor) * period[pair]) * (1 - kept) + frequency * kept;
  }
  rope.magnitude = yarn_magnitude(settings, factor);
  const double extended = std::min<double>(factor * trained_length, Config::kMaxSize);
  rope.max_positions = std::max(rope.max_positions, static_cast<Index>(extended));
}

void refuse_unimplemented(const Config& config, const Config& settings) {
  for (const Config* place : {&config, &settings}) {
    if (place->number("partial_rotary_factor", 1) != 1) {
      place->refuse("partial_rotary_factor", "but this family turns every column of a head");
    }
  }
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings.has(layer_type)) {
      settings.refuse(layer_type, "but this family has one RoPE for all its layers");
    }
  }
}

}  // namespace

RopeSpec read_rope(const Config& config, Index head_size, Index max_positions) {
  const char* key = config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Config settings = config.section(key);
  refuse_unimplemented(config, settings);

  const double theta = settings.positive("rope_theta", config.positive("rope_theta", 10000));
  constexpr std::string_view kTrainedLength = "original_max_position_embeddings";
  const auto trained_length = static_cast<double>(
      config.size(kTrainedLength, settings.size(kTrainedLength, max_positions)));

  RopeSpec rope{.max_positions = max_positions};
  for (const float period : periods(theta, head_size)) rope.frequencies.push_back(1 / period);

  const char* type_key = settings.has("rope_type") ? "rope_type" : "type";
  const std::string type = settings.text(type_key, "default");
  if (type == "linear") {
    const float factor = f32(settings.positive("factor"));
    for (float& frequency : rope.frequencies) frequency /= factor;
  } else if (type == "llama3") {
    scale_llama3(settings, trained_length, rope);
  } else if (type == "yarn") {
    scale_yarn(settings, theta, trained_length, rope);
  } else if (type != "default") {
    settings.refuse(type_key,
                    "a RoPE scaling that Graft does not implement; it has linear, llama3 and yarn");
  }
  const auto usable = [](float value) { return std::isfinite(value) && value > 0; };
  if (!std::ranges::all_of(rope.frequencies, usable) || rope.magnitude < 1e-6 ||
      rope.magnitude > 1e6) {
    config.refuse(key, "which gives rotations that are out of range");
  }
  return rope;
}

}  // namespace graft
