#include "config/trl_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/paths.h"
#include "base/strings.h"
#include "config/trl_keys.h"
#include "data/data_folder.h"
#include "formats/hub_repository.h"
#include "platform/error.h"

namespace graft::config {
namespace {

constexpr std::string_view kTrlMarks =
    "model_name_or_path dataset_name datasets output_dir use_peft per_device_train_batch_size";
constexpr std::string_view kOwnMarks =
    "model data output method rank lr epochs steps batch_size "
    "batch-size";

/// `words` are separated by spaces, and one that ends in `*` is a prefix.
bool is_among(std::string_view word, std::string_view words) {
  while (!words.empty()) {
    const std::string_view first = words.substr(0, words.find(' '));
    if (first.ends_with('*') ? word.starts_with(first.substr(0, first.size() - 1))
                             : word == first) {
      return true;
    }
    words.remove_prefix(std::min(words.size(), first.size() + 1));
  }
  return false;
}

/// Where a file's data lies. The functions below throw InputError, with the cause alone, if DATA
/// cannot name exactly those rows.
struct TrlData {
  std::vector<std::string> paths;
  /// Of the folders and hub datasets among them. Empty if there are none.
  std::string split;
};

std::string text_in_set(const Json& set, const char* key, const std::string& fallback = "") {
  const Json value = set.value(key, Json());
  if (value.is_null()) return fallback;
  if (!value.is_string()) fail_input("its {} must be text, not {:.100}", key, dump_json(value));
  return value;
}

void check_keys_of_set(const Json& set, bool lists_files) {
  for (const auto& [key, value] : set.items()) {
    const bool is_followed =
        key == "path" || key == "split" || key == (lists_files ? "data_files" : "name");
    if (!is_followed && !value.is_null()) fail_input("its key {:.100} cannot be followed", key);
  }
}

std::vector<std::string> data_files_of(const Json& set, const std::string& split) {
  Json files = set.value("data_files", Json());
  if (!files.is_object()) files = Json{{"train", files}};
  const Json listed = files[split].is_array() ? files[split] : Json::array({files[split]});
  std::vector<std::string> paths;
  for (const Json& file : listed) {
    if (file.is_string()) paths.push_back(file);
  }
  if (paths.empty() || paths.size() < listed.size()) {
    fail_input("its data_files name no files for the split '{:.100}'", split);
  }
  return paths;
}

/// As `load_dataset(name, config)[split]` has it. A file counts as the split `train`.
TrlData find_named_data(const std::string& name, const std::string& config,
                        const std::string& split) {
  const Path place = with_home(name);
  if (is_folder(place)) {
    // A set's only config may have a name, but no folder.
    const bool is_whole = config.empty() || (config == "default" && !is_present(place / config));
    const Path folder = is_whole ? place : place / config;
    // A missing split is then named with the file's other faults, before the model is fetched.
    Reporter silent;
    choose_folder_files(folder, {.split = split, .split_by = SplitBy::File}, silent);
    return {{folder}, split};
  }
  if (is_present(place)) {
    if (split != "train") fail_input("it is one file, without a split '{:.100}'", split);
    return {{place}};
  }
  if (!is_repository(name)) {
    fail_input("'{:.100}' is no local file or folder, nor a hub dataset spelled org/name", name);
  }
  return {{"hf:" + name + (config.empty() ? "" : ":") + config}, split};
}

TrlData find_data_of_set(const Json& set, const std::string& split) {
  const std::string path = text_in_set(set, "path");
  const bool lists_files = path == "json" || path == "csv" || path == "parquet" || path == "arrow";
  check_keys_of_set(set, lists_files);
  // A set's own split is what it adds to the rows for training.
  const std::string own = text_in_set(set, "split", "train");
  if (lists_files) return {data_files_of(set, split == "train" ? own : split)};
  if (split != "train") fail_input("{:.100} adds no rows to the split '{:.100}'", path, split);
  return find_named_data(path, text_in_set(set, "name"), own);
}

/// All the sets in the list of `datasets`. `split` chooses among each one's `data_files`.
TrlData find_listed_data(const ConfigEntry& datasets, const std::string& split) {
  const bool is_nested = datasets.form == ConfigEntry::Form::Nested;
  TrlData all;
  for (const Json& set : is_nested ? parse_json(datasets.value, datasets.key) : Json::array({0})) {
    if (!set.is_object()) fail_input("list sets that each have a path");
    const TrlData data = find_data_of_set(set, split);
    if (!all.split.empty() && !data.split.empty() && all.split != data.split) {
      fail_input("its sets name the splits '{:.100}' and '{:.100}', and @split is one for all",
                 all.split, data.split);
    }
    if (!data.split.empty()) all.split = data.split;
    all.paths.insert(all.paths.end(), data.paths.begin(), data.paths.end());
  }
  return all;
}

class TrlTranslation {
 public:
  TrlTranslation(std::span<const ConfigEntry> entries, Schema& typed) : typed_(typed) {
    for (const ConfigEntry& entry : entries) {
      if (!left_.emplace(entry.key, entry).second) refuse(entry, "it is set twice; keep one");
    }
    translate_names();
    translate_steps();
    translate_schedule();
    translate_optimizer();
    translate_numbers();
    translate_saving();
    translate_data();
    judge_the_rest();
  }

  std::vector<ConfigEntry> flags;
  /// By line.
  std::multimap<int, std::string> refusals;
  std::multimap<int, std::string> caveats;
  std::vector<std::string> idle;

 private:
  /// With `fallback` for its value if the file gives none.
  ConfigEntry take(std::string_view key, std::string_view fallback = "") {
    auto node = left_.extract(std::string(key));
    ConfigEntry entry = node ? node.mapped() : ConfigEntry{.key = std::string(key)};
    if (entry.value.empty()) entry.value = fallback;
    return entry;
  }

  template <class Value>
  Value read(const ConfigEntry& entry) {
    Value value{};
    try {
      if (!entry.value.empty()) read_value(entry.value, value);
    } catch (const InputError& error) {
      refuse(entry, error.what());
    }
    return value;
  }

  void set(std::string_view flag, const ConfigEntry& from,
           const std::optional<std::string>& value = {}) {
    const bool is_scalar = value || from.form == ConfigEntry::Form::Empty;
    const ConfigEntry entry = {std::string(flag), from.line,
                               is_scalar ? ConfigEntry::Form::Scalar : from.form,
                               value.value_or(from.value), from.items};
    if (!entry.value.empty()) flags.push_back(entry);
  }

  void refuse(const ConfigEntry& entry, std::string_view why) {
    refusals.emplace(entry.line, fmt::format("{:.100}: {}", entry.key, why));
  }
  void caution(const ConfigEntry& entry, std::string_view why) {
    caveats.emplace(entry.line, fmt::format("{}: {}", entry.key, why));
  }
  void pass_over(const ConfigEntry& entry) {
    if (entry.line > 0) idle.push_back(entry.key);
  }

  void translate_names() {
    const ConfigEntry use_peft = take("use_peft");
    const bool continues = typed_.given("init-adapter");
    const bool is_lora = typed_.given("method") ? typed_.find("method")->get() == "lora"
                                                : read<bool>(use_peft) || continues;
    set("method", use_peft, is_lora ? "lora" : "full");
    for (const TrlRename& rename : kTrlRenames) {
      const ConfigEntry entry = take(rename.key, rename.fallback);
      // An adapter to start from has its own shape.
      if (rename.needs_peft && (!is_lora || (continues && rename.flag != "dropout"))) {
        pass_over(entry);
        continue;
      }
      set(rename.flag, entry);
      if (rename.flag == "targets" && entry.value.empty() && !typed_.given("targets")) {
        caution(use_peft,
                "without lora_target_modules all linear layers are adapted, where PEFT takes a "
                "few, such as q_proj and v_proj");
      }
    }
  }

  void translate_steps() {
    const ConfigEntry rows = take("per_device_train_batch_size", "8");
    const std::int64_t passes = read<int>(take("gradient_accumulation_steps", "1"));
    set("batch-size", rows, std::to_string(read<int>(rows) * passes));
    const ConfigEntry steps = take("max_steps");
    const ConfigEntry epochs = take("num_train_epochs", "3");
    read<std::int64_t>(steps) > 0 ? set("steps", steps) : set("epochs", epochs);

    const ConfigEntry old_length = take("max_seq_length", "1024");
    // An empty one lifts the limit.
    const ConfigEntry length = take("max_length");
    set("max-length", length.line > 0 ? length : old_length);

    const ConfigEntry order = take("train_sampling_strategy", "random");
    if (order.value == "sequential") {
      set("no-shuffle", order, "true");
    } else if (order.value != "random") {
      caution(order, "rows come in random order, since nothing is padded");
    }
  }

  void translate_schedule() {
    const ConfigEntry kind = take("lr_scheduler_type", "linear");
    const ConfigEntry steps = take("warmup_steps", "0");
    const ConfigEntry ratio = take("warmup_ratio", "0");
    if (!is_among(kind.value, "linear cosine constant constant_with_warmup")) {
      return refuse(kind, "use linear, cosine, constant or constant_with_warmup");
    }
    set("schedule", kind, kind.value.substr(0, kind.value.find('_')));
    if (kind.value == "constant") return set("warmup", kind, "0");
    set("warmup", read<double>(steps) != 0 ? steps : ratio);
  }

  void translate_optimizer() {
    const ConfigEntry kind = take("optim", "adamw_torch");
    const ConfigEntry first = take("adam_beta1", "0.9");
    const ConfigEntry second = take("adam_beta2", "0.999");
    const ConfigEntry epsilon = take("adam_epsilon");
    if (kind.value == "sgd") return set("optimizer", kind);
    if (!is_among(kind.value, "adamw_* paged_adamw_*")) return refuse(kind, "use AdamW or sgd");
    if (is_among(kind.value, "adamw_8bit adamw_bnb_8bit adamw_torch_* paged_adamw_8bit") &&
        kind.value.ends_with("bit")) {
      caution(kind, "AdamW's state is kept in f32");
    }
    if (first.line + second.line > 0) {
      set("betas", first.line > 0 ? first : second, first.value + "," + second.value);
    }
    set("eps", epsilon);
  }

  void translate_numbers() {
    if (const ConfigEntry cpu = take("use_cpu"); read<bool>(cpu)) set("device", cpu, "cpu");
    // TRL computes in bf16 unless it is told not to. `auto` does so where that is faster.
    const ConfigEntry bf16 = take("bf16", "true");
    const ConfigEntry halves = take("fp16");
    const ConfigEntry old_type = take("torch_dtype", "float32");
    const ConfigEntry type = take("dtype", old_type.value);
    if (!read<bool>(bf16) && !read<bool>(halves) && type.value == "float32") {
      set("precision", bf16, "f32");
    } else {
      for (const ConfigEntry* entry : {&bf16, &halves, &old_type, &type}) pass_over(*entry);
    }

    const ConfigEntry nibbles = take("load_in_4bit");
    const ConfigEntry bytes = take("load_in_8bit");
    if (read<bool>(nibbles)) {
      set("quantize", nibbles, "nf4");
    } else if (read<bool>(bytes)) {
      set("quantize", bytes, "q8_0");
      caution(bytes, "the weights are quantised as GGUF's Q8_0, not as LLM.int8");
    }
  }

  void set_interval(std::string_view flag, const ConfigEntry& steps) {
    const auto count = read<double>(steps);
    if (count < 1) return refuse(steps, "give a number of steps, not a fraction");
    set(flag, steps, fmt::format("{:.0f}", count));
  }

  void translate_saving() {
    const ConfigEntry strategy = take("save_strategy", "steps");
    const ConfigEntry steps = take("save_steps", "500");
    if (strategy.value == "steps") {
      set_interval("save-every", steps);
    } else {
      caution(strategy,
              format_message(
                  "a checkpoint is written every 30 minutes and at the end; see @save-every"));
    }
    const ConfigEntry resume = take("resume_from_checkpoint", "false");
    if (is_among(resume.value, "true True")) {
      set("resume", resume);
    } else if (!is_among(resume.value, "false False")) {
      refuse(resume,
             format_message(
                 "@resume takes Graft's own checkpoints; for TRL's adapter, use @init-adapter"));
    }
  }

  void translate_data() {
    const ConfigEntry listed = take("datasets");
    const ConfigEntry name = take("dataset_name");
    const ConfigEntry& source = listed.value.empty() ? name : listed;
    const ConfigEntry config = take("dataset_config");
    const auto set_split = [&](std::string_view flag, std::string_view split_flag,
                               const ConfigEntry& split, const ConfigEntry& asker,
                               std::string_view way_out) {
      const std::string wanted = typed_.given(split_flag)
                                     ? typed_.find(split_flag)->get().get<std::string>()
                                     : split.value;
      try {
        const TrlData data = listed.value.empty()
                                 ? find_named_data(name.value, config.value, wanted)
                                 : find_listed_data(listed, split.value);
        flags.push_back({std::string(flag), asker.line, ConfigEntry::Form::List,
                         fmt::format("{}", fmt::join(data.paths, ", ")), data.paths});
        set(split_flag, asker, data.split);
      } catch (const InputError& error) {
        refuse(asker, fmt::format("{}{}; or give {}", &asker == &source ? "" : source.key + ": ",
                                  error.what(), way_out));
      }
    };
    const ConfigEntry training = take("dataset_train_split", "train");
    const ConfigEntry test = take("dataset_test_split", "test");
    if (!source.value.empty() && !typed_.given("data")) {
      set_split("data", "split", training, source, "DATA after MODEL");
    }
    // TRL holds these rows out whether or not it validates.
    const ConfigEntry share = take("test_split_size");
    set("eval-fraction", share);
    const bool has_rows =
        !share.value.empty() || typed_.given("eval-data") || typed_.given("eval-fraction");
    const ConfigEntry strategy = take("eval_strategy", take("evaluation_strategy", "no").value);
    if (translate_validation(strategy) && !has_rows) {
      set_split("eval-data", "eval-split", test, strategy,
                format_message("@eval-data or @eval-fraction"));
    }
  }

  /// Whether there is any.
  bool translate_validation(const ConfigEntry& strategy) {
    const auto logged = left_.find("logging_steps");
    const ConfigEntry steps =
        take("eval_steps", logged != left_.end() ? logged->second.value : "10");
    strategy.value == "steps" ? set_interval("eval-every", steps) : pass_over(steps);
    if (is_among(strategy.value, "steps epoch")) return true;
    if (!is_among(strategy.value, "no false")) refuse(strategy, "use no, steps or epoch");
    return false;
  }

  void judge_the_rest() {
    for (const auto& [key, entry] : left_) {
      const auto names_it = [&key = key](const TrlLimit& limit) {
        return is_among(key, limit.keys);
      };
      const auto* refusal = std::ranges::find_if(kTrlRefusals, names_it);
      const auto* caveat = std::ranges::find_if(kTrlCaveats, names_it);
      const auto breaks = [&value = entry.value](const TrlLimit& limit) {
        std::string plain = value;
        if (is_among(lower_case(value), "true yes on")) plain = "true";
        if (is_among(lower_case(value), "false no off")) plain = "false";
        return !plain.empty() && !is_among(plain, limit.values);
      };
      if (refusal != kTrlRefusals.end()) {
        if (breaks(*refusal)) refuse(entry, spell_options(refusal->why));
      } else if (caveat != kTrlCaveats.end()) {
        if (breaks(*caveat)) caution(entry, spell_options(caveat->why));
      } else if (is_among(key, kTrlIdleKeys)) {
        pass_over(entry);
      } else {
        refuse(entry,
               "it is no key of TRL's that Graft knows; give Graft's own options outside the file");
      }
    }
  }

  Schema& typed_;
  std::map<std::string, ConfigEntry> left_;
};

std::string on_line(int line) { return line > 0 ? fmt::format("line {}: ", line) : ""; }

}  // namespace

bool is_trl_config(std::span<const ConfigEntry> entries) {
  const auto has = [&](std::string_view keys) {
    return std::ranges::any_of(entries,
                               [&](const ConfigEntry& entry) { return is_among(entry.key, keys); });
  };
  return has(kTrlMarks) && !has(kOwnMarks);
}

std::vector<ConfigEntry> from_trl_config(std::span<const ConfigEntry> entries,
                                         const std::string& path, Schema& typed,
                                         Reporter& reporter) {
  const TrlTranslation translation(entries, typed);
  if (!translation.refusals.empty()) {
    std::string list;
    for (const auto& [line, text] : translation.refusals) list += "\n  " + on_line(line) + text;
    fail_input("{} is a file for TRL, and these of its keys cannot be followed:{}", path, list);
  }
  std::string shown;
  for (const ConfigEntry& flag : translation.flags) {
    shown += fmt::format("\n  {}: {}", flag.key, flag.value);
  }
  reporter.notice(
      fmt::format("{} is a file for TRL. With TRL's defaults for one device, and before other "
                  "options, it says:{}",
                  path, shown));
  reporter.notice(
      format_message("Unlike in TRL, only answers are trained, and plain prompts get the chat "
                     "template unless @raw "
                     "is given. A model with experts has no load-balancing loss unless "
                     "router_aux_loss_coef is set"));
  if (!translation.idle.empty()) {
    reporter.notice(fmt::format("Not needed here: {}", fmt::join(translation.idle, ", ")));
  }
  for (const auto& [line, text] : translation.caveats) {
    reporter.warning(fmt::format("{}, {}{}", path, on_line(line), text));
  }
  return translation.flags;
}

std::string own_name_of(std::string_view name) {
  const std::string key = replace_all(name.substr(name.starts_with("--") ? 2 : 0), "-", "_");
  for (const TrlRename& rename : kTrlRenames) {
    if (rename.key == key) return std::string(rename.flag);
  }
  for (const auto& [keys, flag] : kTrlRelatives) {
    if (is_among(key, keys)) return std::string(flag);
  }
  return {};
}

}  // namespace graft::config
