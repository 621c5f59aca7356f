#include "train/checkpoints/run_record.h"

#include "adapters/peft_config.h"
#include "backend/precision.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/paths.h"
#include "platform/error.h"

namespace graft {
namespace {

std::string way_out() {
  return format_message("or start again with @overwrite or in another folder");
}

std::string hex(std::uint64_t value) { return fmt::format("{:016x}", value); }

std::uint64_t read_hex(const Json& text) {
  return std::strtoull(text.get<std::string>().c_str(), nullptr, 16);
}

Precision read_precision(const Json& name) {
  for (const Precision precision : {Precision::BF16, Precision::Int8, Precision::FP8}) {
    if (name == precision_name(precision)) return precision;
  }
  return Precision::F32;
}

void check_same_settings(const Json& saved, const Json& settings, const Path& file) {
  for (const auto& [name, value] : settings.items()) {
    const Json before = saved.value(name, Json());
    if (before == value) continue;
    // Its default is saved as nothing, as in the runs from before the option.
    const char* absent = name == "moe-combine-gradient" ? "\"serial\"" : "left out";
    const auto shown = [absent](const Json& given) {
      return given.is_null() ? absent : dump_json(given);
    };
    // A switch is spelled as if it were on, and here its value follows.
    const std::string spelled = option(name).substr(0, option(name).find('='));
    fail_input("cannot resume {}: it ran with {} {}, not {}; use the same options, {}",
               file.parent_path().string(), spelled, shown(before), shown(value), way_out());
  }
}

}  // namespace

RunRecord RunRecord::read(const Path& file, const RunSettings& settings) try {
  const Json json = read_json_object(file);
  if (json.at("format") != kFormat) {
    fail_input("{} has format {}, and this release reads format {}; use a newer one", file.string(),
               dump_json(json.at("format")), kFormat);
  }
  check_same_settings(json.at("settings"), settings.fixed, file);
  const Json& chosen = json.at("chosen");
  RunRecord record = {.model = json.at("model"),
                      .model_fingerprint = read_hex(json.at("model_fingerprint")),
                      .model_digest = json.value("model_digest", ""),
                      .init_adapter_digest = json.value("init_adapter_digest", ""),
                      .data_fingerprint = read_hex(json.at("data_fingerprint")),
                      .unix_time = json.at("unix_time"),
                      .steps = json.at("steps"),
                      .precision = read_precision(chosen.at("precision")),
                      .on_gpu = chosen.value("device", "cpu") == "cuda",
                      .shares_prefixes = chosen.value("share-prefixes", false),
                      .micro_batch_tokens = chosen.at("micro-tokens"),
                      .checkpointed_blocks = chosen.at("recomputed-blocks"),
                      .layout = chosen.value("layout", "")};
  if (record.micro_batch_tokens < 1 || record.checkpointed_blocks < 0) {
    fail_input("{} is damaged: its memory plan is out of range", file.string());
  }
  return record;
} catch (const Json::exception& error) {
  fail_input("{} is damaged: {}", file.string(), error.what());
}

bool RunRecord::has_settings(const Path& file, const RunSettings& settings) try {
  read(file, settings);
  return true;
} catch (const InputError&) {
  return false;
}

void RunRecord::write(const Path& file, const RunSettings& settings) const {
  Json json = {{"format", kFormat},
               {"model", model},
               {"model_fingerprint", hex(model_fingerprint)},
               {"model_digest", model_digest},
               {"inputs", settings.inputs},
               {"data_fingerprint", hex(data_fingerprint)},
               {"unix_time", unix_time},
               {"steps", steps},
               {"settings", settings.fixed},
               {"chosen",
                {{"precision", precision_name(precision)},
                 {"micro-tokens", micro_batch_tokens},
                 {"recomputed-blocks", checkpointed_blocks}}}};
  if (!init_adapter_digest.empty()) json["init_adapter_digest"] = init_adapter_digest;
  if (on_gpu) json["chosen"]["device"] = "cuda";
  if (shares_prefixes) json["chosen"]["share-prefixes"] = true;
  if (!layout.empty()) json["chosen"]["layout"] = layout;
  write_file_atomically(file, dump_json(json, 2) + "\n");
}

RuntimeOptions RunRecord::carry_over(TrainOptions& options) const {
  if (!shares_prefixes) options.share_prefixes = false;
  if (is_8_bit(precision) && options.runtime.precision == Precision::Auto) {
    const bool moves = options.runtime.device == (on_gpu ? Device::Cpu : Device::Cuda);
    options.runtime.precision = moves ? Precision::BF16 : precision;
  }
  RuntimeOptions runtime = options.runtime;
  if (runtime.device == Device::Auto) runtime.device = on_gpu ? Device::Cuda : Device::Cpu;
  if (runtime.precision == Precision::Auto) runtime.precision = precision;
  return runtime;
}

void RunRecord::check_continues(const RunRecord& earlier, const Path& folder,
                                Reporter& reporter) const {
  const auto differs = [](const std::string& now, const std::string& then) {
    return !then.empty() && now != then;
  };
  if (model_fingerprint != earlier.model_fingerprint ||
      differs(model_digest, earlier.model_digest)) {
    fail_input("cannot resume {}: it was trained from another model ({}); use that one, {}",
               folder.string(), earlier.model, way_out());
  }
  if (differs(init_adapter_digest, earlier.init_adapter_digest)) {
    fail_input("cannot resume {}: it began with another @init-adapter; use that one, {}",
               folder.string(), way_out());
  }
  if (data_fingerprint != earlier.data_fingerprint) {
    fail_input(
        "cannot resume {}: the data gives other tokens than it did; use the same file, "
        "template and @max-length, {}",
        folder.string(), way_out());
  }
  if (steps != earlier.steps) {
    reporter.warning(
        fmt::format("the run now has {} steps, not {}, and the learning rate follows "
                    "the new length from here",
                    steps, earlier.steps));
  }
  if (precision != earlier.precision) {
    reporter.warning(format_message("@precision changes from {} to {}, which changes rounding",
                                    precision_name(earlier.precision), precision_name(precision)));
  }
  if (on_gpu != earlier.on_gpu) {
    reporter.warning(
        format_message("@device changes to {}, which changes rounding", on_gpu ? "cuda" : "cpu"));
  }
  if (shares_prefixes != earlier.shares_prefixes)
    reporter.warning(format_message("@no-share-prefixes is new, and changes rounding"));
  if (layout != earlier.layout) {
    const auto shown = [](const std::string& own) { return own.empty() ? "one process" : own; };
    reporter.warning(fmt::format("the ranks change from {} to {}, which changes rounding",
                                 shown(earlier.layout), shown(layout)));
  } else if (micro_batch_tokens != earlier.micro_batch_tokens) {
    reporter.warning(format_message("@micro-tokens changes from {} to {}, which changes rounding",
                                    earlier.micro_batch_tokens, micro_batch_tokens));
  }
}

std::string adapter_digest(const Path& adapter) {
  if (!is_folder(adapter)) return hex(hash_bytes(MappedFile(adapter).bytes()));
  const std::uint64_t config = hash_bytes(MappedFile(adapter / kAdapterConfigFile).bytes());
  return hex(hash_bytes(MappedFile(adapter / kAdapterWeightsFile).bytes(), config));
}

}  // namespace graft
