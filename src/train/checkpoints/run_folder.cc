#include "train/checkpoints/run_folder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <fstream>
#include <ranges>

#include "base/paths.h"
#include "base/staged_folder.h"
#include "base/units.h"
#include "platform/error.h"
#include "report/run_reports.h"
#include "train/checkpoints/run_record.h"
#include "train/checkpoints/shard_files.h"
#include "train/options.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kCheckpointsKept = 2;
constexpr std::string_view kCheckpointPrefix = "step-";
constexpr const char* kSaves = "saves";
constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kRecord = "run.json";
constexpr const char* kReplacement = "replacement.partial";
constexpr std::array<const char*, 3> kResults = {"adapter_model.safetensors", "model.safetensors",
                                                 "model.safetensors.index.json"};
// Everything else that a run writes at the top, or that would be read along with it. The record
// is last, so that a folder which is half cleared is still known as a run's.
constexpr std::array kOtherOutput = {"adapter_config.json",
                                     "config.json",
                                     "generation_config.json",
                                     "preprocessor_config.json",
                                     "processor_config.json",
                                     "graft.json",
                                     "tokenizer.json",
                                     "tokenizer.model",
                                     "tokenizer_config.json",
                                     "special_tokens_map.json",
                                     "added_tokens.json",
                                     "chat_template.jinja",
                                     "chat_template.json",
                                     "additional_chat_templates",
                                     kMetrics,
                                     kRecord};

void remove_path(const Path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  if (error) fail("cannot remove {}: {}", path.string(), error.message());
}

Path unfinished(const Path& path) { return Path(path).concat(AtomicFile::kSuffix); }

// It loses its name first, so that half a checkpoint is never taken for a whole one.
void remove_checkpoint(const Path& save) {
  remove_path(unfinished(save));
  rename_durably(save, unfinished(save));
  remove_path(unfinished(save));
}

Path save_in(const Path& folder, std::int64_t step) {
  return folder / kSaves / fmt::format("{}{}", kCheckpointPrefix, step);
}

std::vector<std::int64_t> saved_steps(const Path& folder) {
  std::vector<std::int64_t> steps;
  for (const Path& entry : entries_of(folder / kSaves)) {
    const std::string name = entry.filename().string();
    std::int64_t step = 0;
    if (!name.starts_with(kCheckpointPrefix)) continue;
    std::from_chars(name.data() + kCheckpointPrefix.size(), name.data() + name.size(), step);
    if (step > 0 && entry == save_in(folder, step)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<Path> output_in(const Path& folder) {
  std::vector<Path> paths;
  for (const char* name : kResults) paths.push_back(folder / name);
  for (const std::int64_t step : saved_steps(folder)) paths.push_back(save_in(folder, step));
  for (const char* name : kOtherOutput) paths.push_back(folder / name);
  std::erase_if(paths, [](const Path& path) { return !is_present(path); });
  return paths;
}

bool holds_result(const Path& folder) {
  return std::ranges::any_of(kResults, [&](const char* file) { return is_present(folder / file); });
}

bool is_draft_of_checkpoint(const Path& entry) {
  const std::string name = entry.filename().string();
  return name.starts_with(kCheckpointPrefix) && name.ends_with(AtomicFile::kSuffix);
}

bool is_draft_of_file(std::string_view name) {
  const auto begins = [&](const char* file) { return name.starts_with(file); };
  return name.ends_with(AtomicFile::kSuffix) &&
         (std::ranges::any_of(kResults, begins) || std::ranges::any_of(kOtherOutput, begins));
}

// The original stays whole, in case the process dies. Links take neither time nor space.
void duplicate(const Path& from, const Path& to) {
  const auto whole = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
  std::error_code error;
  fs::copy(from, to, whole | fs::copy_options::create_hard_links, error);
  if (!error) return;
  remove_path(to);
  fs::copy(from, to, whole, error);
  if (error) fail("cannot copy {}: {}", from.string(), error.message());
}

// Of files that no run wrote, only an adapter's may be replaced, and only on request.
void check_foreign_files(const Path& folder, const std::vector<Path>& files, bool overwrite) {
  const bool adapter =
      is_present(folder / "adapter_config.json") && !is_present(folder / "config.json");
  if (adapter && overwrite) return;
  std::string names;
  for (const Path& file : files) names += (names.empty() ? "" : ", ") + file.filename().string();
  fail_input("{} holds {}, which no run of Graft wrote; choose another folder{}", folder.string(),
             names, adapter ? spell_options(", or add @overwrite to remove them") : "");
}

std::string number(double value) {
  // A float keeps its point, so that every reader gives it one type.
  const std::string text = std::isfinite(value) ? fmt::format("{}", value) : "null";
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace

void refuse_model_in_shards(const Path& folder) {
  if (holds_result(folder)) return;
  const bool is_save = holds_shards(folder);
  const Path run = is_save ? fs::canonical(folder).parent_path().parent_path() : folder;
  for (const std::int64_t step : saved_steps(run) | std::views::reverse) {
    const Path save = save_in(run, step);
    if (!holds_shards(save) || (is_save && !is_same_file(save, folder))) continue;
    // In a folder of its own, so that the run is left as it is, and may still be going on.
    fail_input(
        "{0} holds the model as the shards of several ranks. To put them together in NEW, run "
        "`mkdir -p NEW/saves && cp '{1}' '{2}' NEW && cp -r '{3}' NEW/saves`, and then that run's "
        "`graft train` command with `-o NEW --resume --steps {4}` in place of any -o, --overwrite, "
        "--steps or --epochs",
        folder.string(), (run / kRecord).string(), (run / kMetrics).string(), save.string(), step);
  }
  if (!is_save) return;
  fail_input(
      "{} holds the model as the shards of several ranks. Move it back among its run's "
      "checkpoints, and name it there to learn how to put them together",
      folder.string());
}

RunFolder::RunFolder(Path output, bool replaces)
    : output_(std::move(output)), path_(replaces ? output_ / kReplacement : output_) {}

RunFolder::RunFolder(const TrainOptions& options, const RunSettings& settings, const Path& model)
    : RunFolder(options.output, false) {
  if (!is_present(output_)) return;
  const std::string name = output_.string();
  if (!fs::is_directory(output_)) fail_input("{} is not a folder; choose another with -o", name);
  lock();
  const Path replacement = output_ / kReplacement;
  for (const Path& folder : {output_, replacement}) settle_folder(folder);
  const std::vector<Path> earlier = output_in(output_);
  std::vector<Path> replaced = output_in(replacement);
  replaced.insert(replaced.end(), earlier.begin(), earlier.end());
  replaced.insert(replaced.end(), {output_, replacement});
  std::vector<Path> inputs = {model, options.init_adapter, options.chat.template_file};
  for (const std::string& data : all_data_paths(options)) inputs.emplace_back(data);
  for (const Path& input : inputs) {
    if (std::ranges::any_of(replaced,
                            [&](const Path& path) { return is_same_file(path, input); })) {
      fail_input("the output in {} would replace {}, which this run reads; choose another folder",
                 name, input.string());
    }
  }
  const bool was_being_replaced = is_present(replacement / kRecord);
  if (earlier.empty() && !was_being_replaced) return;
  if (options.resume) choose_run_to_resume(settings);
  if (!earlier.empty() && !is_present(output_ / kRecord)) {
    check_foreign_files(output_, earlier, options.overwrite || replaces());
  }
  if (options.overwrite) {
    if (was_being_replaced || holds_result(output_) || !saved_steps(output_).empty()) {
      path_ = replacement;
    }
  } else if (!options.resume) {
    fail_input("{} already holds a run; add @resume to go on with it, or @overwrite to replace it",
               name);
  } else if (const std::vector<std::int64_t> steps = saved_steps(path_); !steps.empty()) {
    resumed_step_ = steps.back();
  } else if (holds_result(path_)) {
    fail_input("{} holds a result but no checkpoint to resume from; use @overwrite to start again",
               path_.string());
  }
}

// The newer of two, unless the flags are only the older one's. Flags of neither are refused for
// the newest that has a checkpoint.
void RunFolder::choose_run_to_resume(const RunSettings& settings) {
  const Path replacement = output_ / kReplacement;
  if (RunRecord::has_settings(replacement / kRecord, settings) ||
      (!RunRecord::has_settings(output_ / kRecord, settings) &&
       !saved_steps(replacement).empty())) {
    path_ = replacement;
  }
}

RunFolder::~RunFolder() {
  if (!lock_ || !has_begun_ || !replaces() || holds_result(path_)) return;
  std::error_code ignored;
  if (saved_steps(path_).empty()) fs::remove_all(path_, ignored);
}

void RunFolder::lock() {
  FileLock lock(output_ / "");
  if (!lock.file) fail_input("cannot open {}: {}", output_.string(), errno_text());
  lock_ = std::move(lock.file);
  if (lock.is_busy) {
    fail_input("another run is using {}; wait for it, or choose another folder", output_.string());
  }
}

Path RunFolder::checkpoint_path(std::int64_t step) const { return save_in(path_, step); }

Path RunFolder::record_path() const { return path_ / kRecord; }

Path RunFolder::metrics_path() const { return path_ / kMetrics; }

Path RunFolder::draft_path(std::int64_t step) const { return unfinished(checkpoint_path(step)); }

void RunFolder::check_space(std::int64_t save_bytes, std::int64_t result_bytes,
                            std::optional<std::int64_t> saves, Reporter& reporter) const {
  // A new checkpoint and a new result are whole before an old one goes.
  const std::int64_t kept = resumed_step_ > 0 ? std::ssize(saved_steps(path_)) : 0;
  const auto peak_of = [&](std::int64_t count) {
    return std::min(count, std::max<std::int64_t>(kCheckpointsKept + 1 - kept, 1)) * save_bytes +
           std::clamp<std::int64_t>(count, 1, kept > 0 && holds_result(path_) ? 1 : 2) *
               result_bytes;
  };
  const std::int64_t bytes = peak_of(saves.value_or(1));
  const std::int64_t peak = peak_of(saves.value_or(kCheckpointsKept + 1));
  Path existing = fs::absolute(path_);
  while (!is_present(existing)) existing = existing.parent_path();
  std::error_code unknown;
  const std::uintmax_t free = fs::space(existing, unknown).available;
  if (!unknown && free < static_cast<std::uintmax_t>(bytes)) {
    fail("saving needs {} of disk space{}, and {} has only {} free", format_bytes(bytes),
         replaces() ? " beside the earlier run, which stays until this one has finished" : "",
         existing.string(), format_bytes(free));
  }
  if (!unknown && free < static_cast<std::uintmax_t>(peak)) {
    reporter.warning(fmt::format("repeated checkpoints take up to {}, and {} has only {} free",
                                 format_bytes(peak), existing.string(), format_bytes(free)));
  }
}

void RunFolder::remove_unfinished() const {
  for (const Path& entry : entries_of(path_ / kSaves)) {
    if (is_draft_of_checkpoint(entry)) remove_path(entry);
  }
  for (const Path& entry : entries_of(path_)) {
    if (is_draft_of_file(entry.filename().string())) remove_path(entry);
  }
}

void RunFolder::begin() {
  make_folder(path_);
  if (!lock_) {
    lock();
    if (!output_in(path_).empty()) fail_input("another run has just used {}", path_.string());
  }
  has_begun_ = true;
  remove_unfinished();
  if (resumed_step_ > 0) return open_metrics(resumed_step_);
  for (const Path& path : output_in(path_)) {
    (path.parent_path() == path_ / kSaves ? remove_checkpoint : remove_path)(path);
  }
}

void RunFolder::open_metrics(std::int64_t kept_steps) {
  const Path file = metrics_path();
  // Steps after the checkpoint will be taken again.
  std::int64_t kept = 0;
  std::ifstream lines(file, std::ios::binary);
  std::string line;
  for (std::int64_t step = 0; step < kept_steps && std::getline(lines, line) && !lines.eof();
       ++step) {
    kept += std::ssize(line) + 1;
  }
  metrics_.emplace(file, OpenFile::Mode::Append).truncate(kept);
}

std::string metrics_line(const StepMetrics& metrics) {
  const auto if_any = [&](const char* key, std::optional<double> value) {
    return value ? fmt::format(R"(, "{}": {})", key, number(*value)) : "";
  };
  const std::string transfers =
      metrics.received_bytes ? fmt::format(R"(, "received_bytes": {})", *metrics.received_bytes) +
                                   if_any("wait_seconds", metrics.wait_seconds)
                             : "";
  return fmt::format(
      R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "samples": {}, "tokens": {}, )"
      R"("target_tokens": {}, "seconds": {}{}}})"
      "\n",
      metrics.step, number(metrics.loss), number(metrics.grad_norm), number(metrics.learning_rate),
      metrics.samples, metrics.tokens, metrics.target_tokens, number(metrics.seconds),
      if_any("aux_loss", metrics.aux_loss) + if_any("eval_loss", metrics.eval_loss) + transfers +
          if_any("publish_seconds", metrics.publish_seconds));
}

void RunFolder::log(const StepMetrics& metrics) {
  if (!metrics_ || logged_step_ == metrics.step) open_metrics(metrics.step - 1);
  logged_step_ = metrics.step;
  metrics_->write(metrics_line(metrics));
}

void RunFolder::begin_checkpoint(std::int64_t step) {
  if (metrics_) metrics_->flush();
  make_folder(draft_path(step));
}

void RunFolder::discard_draft(std::int64_t step) const {
  std::error_code ignored;
  fs::remove_all(draft_path(step), ignored);
}

void RunFolder::commit_checkpoint(std::int64_t step) {
  rename_durably(draft_path(step), checkpoint_path(step));
  // A checkpoint that only some ranks began.
  remove_unfinished();
  const std::vector<std::int64_t> steps = saved_steps(path_);
  for (std::size_t i = 0; i + kCheckpointsKept < steps.size(); ++i)
    remove_checkpoint(checkpoint_path(steps[i]));
}

void RunFolder::replace_earlier_run() {
  StagedFolder staged(output_);
  for (const Path& entry : entries_of(path_)) {
    const Path name = entry.filename();
    if (!is_foreign_report(output_ / name)) duplicate(entry, staged.path() / name);
  }
  // What someone has put among the checkpoints stays.
  const std::vector<Path> earlier = output_in(output_);
  for (const Path& entry : entries_of(output_ / kSaves)) {
    if (std::ranges::count(earlier, entry) > 0 || is_draft_of_checkpoint(entry)) continue;
    duplicate(entry, staged.path() / kSaves / entry.filename());
  }
  staged.commit([&](const std::string& name) {
    return name == kReplacement || std::ranges::count(earlier, output_ / name) > 0 ||
           is_draft_of_file(name) || (is_report_name(name) && !is_foreign_report(output_ / name));
  });
  path_ = output_;
}

}  // namespace graft
