#include <algorithm>
#include <cmath>
#include <numbers>

#include "families/gguf/rules.h"
#include "families/rope.h"

namespace graft {
namespace {

constexpr std::string_view kTrainedLength = "original_max_position_embeddings";
constexpr std::string_view kTrainedLengthKey = "rope.scaling.original_context_length";
constexpr std::string_view kPatternKey = "attention.rope_pattern";

// YaRN's optional numbers: in GGUF, and in config.json.
constexpr std::pair<std::string_view, std::string_view> kYarnNumbers[] = {
    {"rope.scaling.yarn_attn_factor", "attention_factor"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
};

std::string scaling_type(const Config& settings) {
  return settings.text("rope_type", settings.text("type", "default"));
}

Index trained_length(const Config& config, Index fallback) {
  return config.size(kTrainedLength, rope_settings(config).size(kTrainedLength, fallback));
}

Index rope_columns(GgufReading& in) { return in.size("rope.dimension_count", read_head_size(in)); }

void write_columns(GgufWriting& out) {
  out.set_size("rope.dimension_count", 2 * std::ssize(out.spec.rope_frequencies.front()));
}

void read_columns(GgufReading& in) {
  in.set("rope_parameters.partial_rotary_factor",
         fraction_of(rope_columns(in), read_head_size(in)));
}

void write_yarn(GgufWriting& out, const Config& settings) {
  const Index stated = out.config.size("max_position_embeddings", out.spec.max_positions);
  const Index trained = trained_length(out.config, stated);
  out.set_number("rope.scaling.factor",
                 settings.positive("factor", static_cast<double>(stated) / trained));
  out.set_size(kTrainedLengthKey, trained);
  if (settings.has("truncate")) {
    out.set("rope.scaling.yarn_truncate", GgufValue::flag(settings.flag("truncate", true)));
  }
  for (const auto& [key, config_key] : kYarnNumbers) {
    if (settings.has(config_key)) out.set_number(key, settings.number(config_key));
  }
  if (settings.has("attention_factor") || settings.number("beta_fast", 32) != 32 ||
      settings.number("beta_slow", 1) != 1) {
    out.warnings.emplace_back(
        "llama.cpp ignores YaRN's attention_factor, beta_fast and beta_slow, unless it is given "
        "its --yarn flags");
  }
}

void read_yarn(GgufReading& in, const std::string& section) {
  in.set(section + ".original_max_position_embeddings",
         in.size(kTrainedLengthKey, in.size("context_length")));
  if (in.size("rope.scaling.yarn_truncate", 1) == 0) in.set(section + ".truncate", false);
  for (const auto& [key, config_key] : kYarnNumbers) {
    if (in.has(key)) in.set(section + "." + std::string(config_key), in.number(key));
  }
}

struct BandScaling {
  double factor = 8;
  double low = 1;
  double high = 4;
  double trained_length = 8192;

  // Each step rounds to f32 where the converter's does, so that the bits are the same.
  std::vector<float> divisors(double base, Index columns) const {
    const auto f32 = [](double value) { return static_cast<float>(value); };
    std::vector<float> result;
    for (const float period : rope_periods(base, columns)) {
      const float frequency = 1 / period;
      const float wavelength = 1 / frequency * f32(2 * std::numbers::pi);
      const float kept = (1 / wavelength * f32(trained_length) - f32(low)) / f32(high - low);
      if (wavelength < f32(trained_length / high)) {
        result.push_back(1);
      } else if (wavelength > f32(trained_length / low)) {
        result.push_back(f32(factor));
      } else {
        result.push_back(1 / ((1 - kept) / f32(factor) + kept));
      }
    }
    return result;
  }
};

void write_divisors(GgufWriting& out) {
  const Config settings = rope_settings(out.config);
  if (scaling_type(settings) != "llama3") return;
  const BandScaling scaling = {
      settings.number("factor"), settings.number("low_freq_factor"),
      settings.number("high_freq_factor"),
      static_cast<double>(trained_length(out.config, out.spec.max_positions))};
  const double base = out.metadata.at(out.architecture + ".rope.freq_base").reals[0];
  out.tables["rope_freqs.weight"] = scaling.divisors(base, out.attention().head_size);
}

void set_long_rope(GgufReading& in, const std::vector<double>& short_divisors,
                   const std::vector<double>& long_divisors, Index trained, double magnitude) {
  in.set("rope_parameters.rope_type", "longrope");
  in.set("rope_parameters.short_factor", short_divisors);
  in.set("rope_parameters.long_factor", long_divisors);
  in.set("rope_parameters.original_max_position_embeddings", trained);
  in.set("rope_parameters.factor",
         static_cast<double>(in.size("context_length")) / std::max<Index>(trained, 1));
  in.set("rope_parameters.attention_factor", magnitude);
}

// The file has lost the settings. The released models' are tried, which every reader of a
// config.json knows; any other divisors are LongRoPE with the same factors at every length.
void read_divisors(GgufReading& in) {
  const std::vector<double> divisors = in.table("rope_freqs.weight", rope_columns(in) / 2);
  if (divisors.empty()) return;
  if (const double factor = in.number("rope.scaling.factor", 1); factor != 0 && factor != 1) {
    in.refuse("rope.scaling.factor", "but Graft cannot apply it on top of rope_freqs.weight");
  }
  const auto fits = [&](const BandScaling& scaling) {
    const auto close = [](double left, double right) { return std::abs(left / right - 1) < 1e-5; };
    return std::ranges::equal(
        scaling.divisors(in.number("rope.freq_base", 10000), rope_columns(in)), divisors, close);
  };
  BandScaling usual = {.factor = divisors.back()};
  // Llama 4's has no band between the two.
  if (!fits(usual)) usual.high = usual.low;
  if (!fits(usual)) return set_long_rope(in, divisors, divisors, in.size("context_length"), 1);
  in.set("rope_parameters.rope_type", "llama3");
  in.set("rope_parameters.factor", usual.factor);
  in.set("rope_parameters.low_freq_factor", usual.low);
  in.set("rope_parameters.high_freq_factor", usual.high);
  in.set("rope_parameters.original_max_position_embeddings",
         static_cast<Index>(usual.trained_length));
}

void write_long_rope(GgufWriting& out) {
  const Config settings = rope_settings(out.config);
  const Index trained = trained_length(out.config, 4096);
  out.set_size(kTrainedLengthKey, trained);
  if (!settings.is_set("long_factor")) return;
  const double factor =
      settings.positive("factor", static_cast<double>(out.spec.max_positions) / trained);
  const double usual = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(trained)) : 1;
  out.set_number("rope.scaling.attn_factor", settings.positive("attention_factor", usual));
  for (const std::string length : {"long", "short"}) {
    const std::vector<double> divisors = settings.positives(length + "_factor");
    out.tables["rope_factors_" + length + ".weight"] = {divisors.begin(), divisors.end()};
  }
}

void read_long_rope(GgufReading& in) {
  const Index trained = in.size(kTrainedLengthKey, in.size("context_length"));
  in.set(kTrainedLength, trained);
  const Index pairs = rope_columns(in) / 2;
  const std::vector<double> long_divisors = in.table("rope_factors_long.weight", pairs);
  const std::vector<double> short_divisors = in.table("rope_factors_short.weight", pairs);
  if (long_divisors.empty() && short_divisors.empty()) return;
  set_long_rope(in, short_divisors, long_divisors, trained,
                in.number("rope.scaling.attn_factor", 1));
}

// What llama.cpp runs, whatever the file says.
constexpr Index kNoRopePeriod = 4;

void write_rope_pattern(GgufWriting& out) {
  std::vector<Index> has_rope;
  for (std::size_t block = 0; block < out.spec.blocks.size(); ++block) {
    has_rope.push_back(out.attention(block).rope >= 0 ? 1 : 0);
  }
  if (has_rope != all_but_every(std::ssize(has_rope), kNoRopePeriod)) {
    out.config.refuse(
        out.config.has("no_rope_layers") ? "no_rope_layers" : "no_rope_layer_interval",
        spell_options(
            "but llama.cpp leaves RoPE out of every fourth block; export it with @format=hf"));
  }
  out.set(kPatternKey, GgufValue::array(GgufType::Bool, has_rope));
}

void read_rope_pattern(GgufReading& in) {
  in.set("no_rope_layers", in.has(kPatternKey) ? in.per_block(kPatternKey)
                                               : all_but_every(in.blocks(), kNoRopePeriod));
}

}  // namespace

Config rope_settings(const Config& config) {
  const Config settings =
      config.section(config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  return settings.has("full_attention") ? settings.section("full_attention") : settings;
}

double rope_base(const Config& config, double default_base) {
  return rope_settings(config).positive("rope_theta", config.positive("rope_theta", default_base));
}

void write_rope(GgufWriting& out, double default_base) {
  out.set_number("rope.freq_base", rope_base(out.config, default_base));
  const Config settings = rope_settings(out.config);
  const std::string type = scaling_type(settings);
  if (type != "linear" && type != "yarn") return;
  out.set("rope.scaling.type", GgufValue::text(type));
  if (type == "yarn") return write_yarn(out, settings);
  out.set_number("rope.scaling.factor", settings.positive("factor"));
}

void read_rope(GgufReading& in, const std::string& section) {
  in.set(section + ".rope_theta", in.number("rope.freq_base", 10000));
  const std::string type = in.text("rope.scaling.type", "linear");
  const double factor = in.number("rope.scaling.factor", in.number("rope.scale_linear", 1));
  // These two describe; they change nothing unless a scaling reads them.
  in.has("rope.scaling.finetuned");
  in.has(kTrainedLengthKey);
  if (type != "linear" && type != "yarn" && type != "none") {
    in.refuse("rope.scaling.type", "a RoPE scaling that Graft does not read for this family");
  }
  const bool scales = type != "none" && factor != 0 && (factor != 1 || type == "yarn");
  in.set(section + ".rope_type", scales ? type : "default");
  if (scales) in.set(section + ".factor", factor);
  if (scales && type == "yarn") read_yarn(in, section);
}

double fraction_of(Index part, Index whole) {
  const auto size = static_cast<double>(std::max<Index>(whole, 1));
  const auto wanted = static_cast<double>(part);
  return wanted / size * size < wanted ? (wanted + 0.5) / size : wanted / size;
}

const GgufRule kRopeColumns = {write_columns, read_columns};
const GgufRule kReadRopeColumns = {nullptr, read_columns};
const GgufRule kRopeDivisors = {write_divisors, read_divisors};
const GgufRule kLongRope = {write_long_rope, read_long_rope};
const GgufRule kRopeBlocks = {write_rope_pattern, read_rope_pattern};

}  // namespace graft
