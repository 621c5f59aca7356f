// Each step rounds to f32 where transformers' does: an angle is a frequency times a position in
// the thousands, so the frequency's last bit shows in the result.
#include "families/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace graft {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

constexpr float f32(double value) { return static_cast<float>(value); }

// PyTorch divides a number by a tensor as a product with the reciprocal.
float divide(double number, float tensor) { return (1 / tensor) * f32(number); }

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

double yarn_growth(double factor, double rate) {
  return factor > 1 ? 0.1 * rate * std::log(factor) + 1 : 1;
}

double yarn_magnitude(const Config& settings, double factor) {
  if (settings.has("attention_factor")) return settings.positive("attention_factor");
  if (settings.is_set("mscale") && settings.is_set("mscale_all_dim")) {
    return yarn_growth(factor, settings.positive("mscale")) /
           yarn_growth(factor, settings.positive("mscale_all_dim"));
  }
  return yarn_growth(factor, 1);
}

// The same idea, with the blend linear in the column and the attention sharpened.
void scale_yarn(const Config& settings, double theta, double trained_length, RopeSpec& rope) {
  const Index columns = 2 * std::ssize(rope.frequencies);
  const double factor = settings.positive("factor", rope.max_positions / trained_length);
  const auto pair_that_rotates = [&](std::string_view key, double fallback) {
    const double rotations = settings.is_set(key) ? settings.positive(key) : fallback;
    return columns * std::log(trained_length / (rotations * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_rotates("beta_fast", 32);
  double last = pair_that_rotates("beta_slow", 1);
  if (settings.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min<double>(last, columns - 1);
  if (first == last) last += 0.001;

  const std::vector<float> period = rope_periods(theta, columns);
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

// Each pair has its own factor: one for sequences within the trained length, one for the others.
void scale_longrope(const Config& settings, double theta, double trained_length, RopeSpec& rope) {
  const std::vector<float> period = rope_periods(theta, 2 * std::ssize(rope.frequencies));
  const auto stretched = [&](std::string_view key) {
    const std::vector<double> factors = settings.positives(key);
    if (factors.size() != period.size()) {
      settings.refuse(
          key,
          fmt::format(
              "but longrope needs a list of {} numbers, one for each pair of columns that rotates",
              period.size()));
    }
    std::vector<float> frequencies(period.size());
    for (std::size_t i = 0; i < period.size(); ++i)
      frequencies[i] = 1 / (f32(factors[i]) * period[i]);
    return frequencies;
  };
  rope.frequencies = stretched("short_factor");
  if (std::vector<float> beyond = stretched("long_factor"); beyond != rope.frequencies) {
    rope.long_rope = {static_cast<Index>(trained_length), std::move(beyond)};
  }
  const double factor = settings.positive("factor", rope.max_positions / trained_length);
  const double grown = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(trained_length)) : 1;
  rope.magnitude = settings.has("attention_factor") ? settings.positive("attention_factor") : grown;
}

// What a set of RoPE frequencies is made from, with transformers' defaults applied.
struct RopeRecipe {
  // "default", "linear", "llama3", "yarn", "longrope" or "proportional".
  std::string type;
  double theta = 0;
  // `partial_rotary_factor`.
  double rotary_fraction = 1;
  Index trained_length = 0;
  // The section of the config that holds the scaling's own keys.
  Config settings;
};

const char* type_key(const Config& settings) {
  return settings.has("rope_type") ? "rope_type" : "type";
}

const char* settings_key(const Config& config) {
  return config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
}

constexpr std::string_view kFraction = "partial_rotary_factor";
constexpr std::string_view kTrainedLength = "original_max_position_embeddings";

// How many of a head's columns RoPE is made for. A proportional one takes all, and stops some.
Index rope_columns(const Config& place, const RopeRecipe& recipe, bool may_leave_out,
                   Index head_size) {
  if (recipe.rotary_fraction > 1) place.refuse(kFraction, "but must not be above 1");
  if (recipe.rotary_fraction == 1 || recipe.type == "proportional") return head_size;
  if (!may_leave_out) place.refuse(kFraction, "but this family rotates every column of a head");
  const auto columns = static_cast<Index>(head_size * recipe.rotary_fraction);
  if (columns == 0 || columns % 2 != 0) {
    place.refuse(kFraction,
                 fmt::format("and RoPE cannot pair {} of a head's {} columns", columns, head_size));
  }
  return columns;
}

// The settings are `parent`'s section `key`.
RopeSpec make_rope(const Config& parent, std::string_view key, const RopeRecipe& recipe,
                   Index columns, Index max_positions) {
  const auto& [type, theta, rotary_fraction, trained_length, settings] = recipe;
  RopeSpec rope{.max_positions = max_positions};
  for (const float period : rope_periods(theta, columns)) rope.frequencies.push_back(1 / period);
  if (type == "linear" || type == "proportional") {
    const double factor =
        type == "linear" ? settings.positive("factor") : settings.positive("factor", 1);
    for (float& frequency : rope.frequencies) frequency /= f32(factor);
  } else if (type == "llama3") {
    scale_llama3(settings, trained_length, rope);
  } else if (type == "yarn") {
    scale_yarn(settings, theta, trained_length, rope);
  } else if (type == "longrope") {
    scale_longrope(settings, theta, trained_length, rope);
  } else if (type != "default") {
    settings.refuse(type_key(settings),
                    "a RoPE scaling that Graft does not implement; it has linear, llama3, yarn, "
                    "longrope and proportional");
  }
  const auto usable = [](float value) { return std::isfinite(value) && value > 0; };
  const bool in_range = rope.magnitude >= 1e-6 && rope.magnitude <= 1e6;
  if (!std::ranges::all_of(rope.frequencies, usable) ||
      !std::ranges::all_of(rope.long_rope.frequencies, usable) || !in_range) {
    parent.refuse(key, "which gives rotations that are out of range");
  }
  if (type == "proportional") {
    const auto turning_pairs = static_cast<Index>(rotary_fraction * columns) / 2;
    std::fill(rope.frequencies.begin() + turning_pairs, rope.frequencies.end(), 0.0F);
  }
  return rope;
}

}  // namespace

std::vector<float> rope_periods(double theta, Index columns) {
  std::vector<float> result;
  for (Index column = 0; column < columns; column += 2) {
    const float exponent = static_cast<float>(column) / static_cast<float>(columns);
    result.push_back(f32(std::pow(double{f32(theta)}, double{exponent})));
  }
  return result;
}

RopeSpec read_rope(const Config& config, const RopeRules& rules, Index head_size,
                   Index max_positions) {
  const char* key = settings_key(config);
  const Config settings = config.has(key) || rules.default_settings.empty()
                              ? config.section(key)
                              : Config::parse(rules.default_settings, config.source());
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (settings.has(layer_type)) {
      settings.refuse(layer_type, "but this family has one RoPE for all its layers");
    }
  }
  const Config& fraction_place = settings.has(kFraction) ? settings : config;
  RopeRecipe recipe{
      .type = settings.text(type_key(settings), "default"),
      .theta = settings.positive("rope_theta", config.positive("rope_theta", rules.theta)),
      .rotary_fraction = fraction_place.positive(
          kFraction, config.is_null(kFraction) ? 1 : rules.rotary_fraction.value_or(1)),
      .trained_length = config.size(kTrainedLength, rules.trained_length.value_or(settings.size(
                                                        kTrainedLength, max_positions))),
      .settings = settings};
  if (rules.has_old_longrope_names && (recipe.type == "su" || recipe.type == "yarn"))
    recipe.type = "longrope";
  const Index columns =
      rope_columns(fraction_place, recipe, rules.rotary_fraction.has_value(), head_size);
  return make_rope(config, key, recipe, columns, max_positions);
}

double read_whole_head_magnitude(const Config& config) {
  constexpr std::string_view kRate = "mscale_all_dim";
  const Config settings = config.section(settings_key(config));
  if (settings.text(type_key(settings), "default") == "default" || !settings.is_set(kRate))
    return 1;
  const double magnitude = yarn_growth(settings.positive("factor"), settings.positive(kRate));
  if (magnitude > 1e6) settings.refuse(kRate, "which gives scores that are out of range");
  return magnitude;
}

RopeSpec read_layer_rope(const Config& parent, std::string_view key, std::optional<double> theta,
                         Index head_size, Index max_positions) {
  const Config settings = parent.section(key);
  if (!settings.flag("truncate", true)) {
    settings.refuse("truncate", "which transformers does not read for a layer type; remove it");
  }
  const RopeRecipe recipe{.type = settings.text(type_key(settings), "default"),
                          .theta = settings.positive("rope_theta", theta),
                          .rotary_fraction = settings.positive(kFraction, 1),
                          .trained_length = settings.size(kTrainedLength, max_positions),
                          .settings = settings};
  const Index columns = rope_columns(settings, recipe, false, head_size);
  RopeSpec rope = make_rope(parent, key, recipe, columns, max_positions);
  if (rope.long_rope.trained_length > 0) {
    settings.refuse("long_factor", "but for a layer type Graft needs it to equal 'short_factor'");
  }
  return rope;
}

}  // namespace graft
