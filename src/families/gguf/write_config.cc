// GGUF has no key for many of transformers' settings, and llama.cpp's converter drops those without
// a word. So what is written is read back and compared, which needs no list of them.
#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "families/gguf/family.h"
#include "platform/error.h"

namespace graft {
namespace {

Config read_back(const Architecture& model, const GgufWriting& written) {
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, values] : written.tables) {
    tensors[name] = StoredTensor::of(values, {std::ssize(values)});
  }
  const std::vector<GgufPlace> places = gguf_places(model);
  for (ModuleId id = 0; id < places.size(); ++id) {
    const ModuleSpec& module = model.modules[id];
    const GgufPlace& place = places[id];
    for (const GgufPiece& piece : place.pieces) {
      tensors[place.weight_name(piece)].shape = place.weight_shape(module, piece);
      if (module.has_bias) tensors[piece.name + ".bias"].shape = place.bias_shape(piece);
    }
  }
  return read_gguf_config(Gguf::of("its GGUF form", written.metadata, tensors)).config;
}

// Numbers that went through the file's f32 come back a few last places off.
void forgive_rounding(float& value, float original) {
  if (std::abs(value - original) <= 1e-5F * std::abs(original)) value = original;
}

void forgive_rounding(std::vector<float>& values, const std::vector<float>& originals) {
  for (std::size_t i = 0; i < std::min(values.size(), originals.size()); ++i) {
    forgive_rounding(values[i], originals[i]);
  }
}

template <class Mixer>
void forgive_scales(BlockSpec& block, const BlockSpec& original) {
  auto* mixer = std::get_if<Mixer>(&block.mixer);
  const auto* before = std::get_if<Mixer>(&original.mixer);
  if (mixer == nullptr || before == nullptr) return;
  forgive_rounding(mixer->scale, before->scale);
  forgive_rounding(mixer->rope_magnitude, before->rope_magnitude);
}

// The shortest window that `read` has lost, or 0.
Index restore_windows(ModelSpec& read, const ModelSpec& original) {
  Index shortest = 0;
  for (std::size_t block = 0; block < std::min(read.blocks.size(), original.blocks.size());
       ++block) {
    auto* attention = std::get_if<AttentionSpec>(&read.blocks[block].mixer);
    const auto* before = std::get_if<AttentionSpec>(&original.blocks[block].mixer);
    if (attention == nullptr || before == nullptr) continue;
    const Index lost = before->window;
    if (attention->window != 0 || lost == 0) continue;
    attention->window = lost;
    shortest = shortest == 0 ? lost : std::min(shortest, lost);
  }
  return shortest;
}

bool same_mathematics(Architecture read, const Architecture& original) {
  const auto same_module = [](const ModuleSpec& left, const ModuleSpec& right) {
    return left.role == right.role && left.weight_shape() == right.weight_shape() &&
           left.has_bias == right.has_bias;
  };
  ModelSpec& spec = read.spec;
  const ModelSpec& wanted = original.spec;
  if (!std::ranges::equal(read.modules, original.modules, same_module) ||
      spec.rope_frequencies.size() != wanted.rope_frequencies.size()) {
    return false;
  }
  spec.max_positions = wanted.max_positions;
  spec.tied_head = wanted.tied_head;
  restore_windows(spec, wanted);
  if (!spec.rope_frequencies.empty() && spec.long_rope.frequencies == spec.rope_frequencies[0]) {
    spec.long_rope = wanted.long_rope.frequencies == wanted.rope_frequencies[0] ? wanted.long_rope
                                                                                : LongRopeSpec{};
  }
  forgive_rounding(spec.long_rope.frequencies, wanted.long_rope.frequencies);
  for (std::size_t set = 0; set < spec.rope_frequencies.size(); ++set) {
    forgive_rounding(spec.rope_frequencies[set], wanted.rope_frequencies[set]);
  }
  for (std::size_t block = 0; block < spec.blocks.size(); ++block) {
    forgive_scales<AttentionSpec>(spec.blocks[block], wanted.blocks[block]);
    forgive_scales<MlaSpec>(spec.blocks[block], wanted.blocks[block]);
  }
  return spec_fingerprint(spec) == spec_fingerprint(wanted);
}

// Names the key that was lost: the one which, put back, changes what was read.
[[noreturn]] void refuse_lost_setting(const Architecture& model, const Config& read) {
  const Config& config = model.text_config;
  const std::string reason = format_message(
      "which a GGUF file of architecture '{}' cannot hold, so llama.cpp would run another model; "
      "export it with @format=hf",
      gguf_architecture(model));
  const Architecture as_read = read_architecture(read);
  std::string suspect;
  std::vector<std::string> keys = config.keys();
  std::ranges::copy(read.keys(), std::back_inserter(keys));
  for (const std::string& key : keys) {
    if (key == "model_type") continue;
    Json mended = read.json();
    mended.erase(key);
    if (config.json().contains(key)) mended[key] = config.json()[key];
    std::optional<Architecture> result;
    try {
      result = read_architecture(Config::parse(dump_json(mended), config.source()));
    } catch (const InputError&) {
      continue;
    }
    if (same_mathematics(*result, model)) config.refuse(key, reason);
    if (suspect.empty() && !same_mathematics(*result, as_read)) suspect = key;
  }
  if (!suspect.empty()) config.refuse(suspect, reason);
  fail_input("{} has a setting {}", config.source(), reason);
}

}  // namespace

GgufWriting write_gguf_config(const Architecture& model, Reporter& reporter) {
  GgufWriting out{model.spec, model.text_config, gguf_architecture(model)};
  out.metadata["general.architecture"] = GgufValue::text(out.architecture);
  for (const GgufRule& rule : find_gguf_family(model).rules) {
    if (rule.write != nullptr) rule.write(out);
  }
  const auto checked = [&] {
    const Config config = read_back(model, out);
    Architecture read = read_architecture(config);
    if (!same_mathematics(read, model)) refuse_lost_setting(model, config);
    return read.spec;
  };
  ModelSpec read = checked();
  const Index window = std::max(restore_windows(read, model.spec), out.ignored_window);
  if (window > 0 && window < model.spec.max_positions) {
    out.set_size("context_length", window);
    checked();
    reporter.notice(fmt::format(
        "llama.cpp has no sliding window for this family, so the file's context is the window's {} "
        "tokens, up to which it is the same model",
        window));
  }
  for (const std::string& warning : out.warnings) reporter.warning(warning);
  return out;
}

}  // namespace graft
