#include <fmt/core.h>

#include <span>
#include <string>

#include "base/units.h"
#include "cli/command.h"
#include "cli/local_ranks.h"
#include "graft/train_options.h"
#include "graft/trainer.h"
#include "platform/error.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

constexpr std::string_view kTask = "Training";

/// The figures of the steps that this process has taken.
class Tally {
 public:
  void add(const StepMetrics& step) {
    last_ = step;
    tokens_ += step.tokens;
    seconds_ += step.seconds;
  }

  std::string status(std::int64_t steps) const {
    if (tokens_ == 0) return "in the first step";
    return fmt::format("step {}/{}, loss {:.4f}, {:.0f} tokens/s", last_.step, steps, last_.loss,
                       static_cast<double>(tokens_) / seconds_);
  }

  std::string summary() const {
    return fmt::format(
        "Trained to step {}: {} tokens in {}, last loss {:.4f}{}.", last_.step, tokens_,
        format_duration(seconds_), last_.loss,
        last_.eval_loss ? fmt::format(", validation loss {:.4f}", *last_.eval_loss) : "");
  }

 private:
  StepMetrics last_;
  std::int64_t tokens_ = 0;
  double seconds_ = 0;
};

// Gives what to tell the user.
std::string stop(Trainer& trainer, const TrainOptions& options) {
  const std::string go_on = fmt::format("To go on, repeat the command with --resume{}.",
                                        options.overwrite ? " in place of --overwrite" : "");
  const bool replaces = trainer.folder() != options.output;
  if (trainer.steps_done() == 0) {
    return "Stopped in the first step. " + (replaces ? "The earlier result is as it was." : go_on);
  }
  trainer.save();
  trainer.publish();
  return fmt::format("Stopped and saved at step {} of {}{}. {}", trainer.steps_done(),
                     trainer.total_steps(),
                     replaces ? fmt::format(", in {}", trainer.folder().string()) : "", go_on);
}

// Until the run has finished, or a signal stops it.
Tally take_steps(Trainer& trainer, const Job& job, SignalWatcher& signals, Reporter& reporter) {
  const std::int64_t steps = trainer.total_steps();
  Tally tally;
  trainer.save_at_once_when([&signals] { return signals.stop_requested(); });
  signals.defer_stops();
  while (true) {
    const std::optional<StepMetrics> taken = trainer.step([&](double share) {
      reporter.progress(kTask, static_cast<double>(trainer.steps_done()) + share,
                        static_cast<double>(steps), tally.status(steps));
      return !signals.stop_requested();
    });
    if (!taken) return tally;
    const StepMetrics& step = *taken;
    tally.add(step);
    if (step.eval_loss) {
      reporter.notice(fmt::format("Step {}: validation loss {:.4f}", step.step, *step.eval_loss));
    }
    reporter.progress(kTask, static_cast<double>(step.step), static_cast<double>(steps),
                      tally.status(steps));
    if (trainer.finished() || job.any(signals.stop_requested())) return tally;
    if (job.any(signals.take_save_request())) {
      trainer.save();
      reporter.notice(fmt::format("Saved at step {}.", step.step));
    }
  }
}

/// What `--profile` prints.
std::string profile_table(std::span<const OperationTime> times) {
  double total = 0;
  for (const OperationTime& time : times) total += time.seconds;
  std::string table = fmt::format("{:<26}{:>9}{:>10}{:>8}{:>11}{:>10}{:>9}\n", "Operation", "Calls",
                                  "Seconds", "Share", "GFLOP", "GFLOP/s", "Of peak");
  for (const auto& [name, calls, seconds, flops, peak] : times) {
    table +=
        fmt::format("{:<26}{:>9}{:>10.3f}{:>7.1f}%", name, calls > 0 ? std::to_string(calls) : "",
                    seconds, total > 0 ? 100 * seconds / total : 0);
    if (flops > 0) table += fmt::format("{:>11.5g}{:>10.1f}", flops / 1e9, flops / seconds / 1e9);
    if (peak > 0) table += fmt::format("{:>8.0f}%", 100 * flops / seconds / peak);
    table += '\n';
  }
  return table;
}

struct Outcome {
  bool finished = false;
  std::string message;
};

Outcome train(const config::TrainCommand& given, const Job& job, SignalWatcher& signals,
              std::atomic<const char*>& on_stop, Console& console) {
  const TrainOptions& options = given.options;
  Reporter silent;
  Reporter& reporter = job.rank() == 0 ? console : silent;
  // The others then find a download in the cache.
  std::optional<Model> model;
  for (const bool first : {true, false}) {
    job.together([&] {
      if (first == (job.rank() == 0))
        model = Model::open(given.model, reporter, given.model_options);
    });
  }
  Trainer trainer(*model, options, reporter, job);
  if (trainer.finished()) {
    std::move(trainer).close();
    return {true, "The run had already finished."};
  }
  // A run that was stopped earlier still waits, since its signal has had another meaning.
  trainer.end_publish_waits_when([&] {
    if (!trainer.finished()) return false;
    on_stop = nullptr;
    return signals.stop_requested();
  });
  console.follow(kTask, static_cast<double>(trainer.steps_done()));
  const Tally tally = take_steps(trainer, job, signals, reporter);
  Outcome outcome{trainer.finished(),
                  trainer.finished() ? tally.summary() : stop(trainer, options)};
  // All ranks measure their peaks at once, as they have run.
  if (const auto times = trainer.profile(); !times.empty() && job.rank() == 0) {
    console.print_text(profile_table(times));
  }
  on_stop = nullptr;
  std::move(trainer).close([&] { return !signals.stop_requested(); });
  return outcome;
}

// The first rank speaks for all, and gives the job its status. A launcher would kill it at the
// first other rank that failed.
std::optional<Outcome> as_rank(double timeout, const std::function<Outcome(const Job&)>& work) {
  const Job job = Job::join(timeout);
  try {
    Outcome outcome = work(job);
    if (job.rank() == 0) return outcome;
  } catch (const std::exception& error) {
    if (job.size() > 1 && !job.failed_together()) job.abort(harmless(error.what()));
    if (job.rank() == 0) throw;
  }
  return std::nullopt;
}

}  // namespace

void run_train(Flags& flags, Console& console) {
  config::TrainCommand given;
  const TrainOptions& options = given.options;
  // It waits until the ranks can tell one another.
  std::exception_ptr wrong_flags;
  try {
    flags.parse(given);
    given.settle(flags);
  } catch (const InputError&) {
    wrong_flags = std::current_exception();
  }
  if (!wrong_flags && given.ranks > 1 && !Job::has_launcher()) {
    throw Finished{run_local_ranks(*given.ranks, flags.words())};
  }

  std::atomic<const char*> on_stop =
      "Saving the steps that are done. A second signal stops at once.";
  SignalWatcher signals([&] {
    if (on_stop != nullptr) console.notice(on_stop.load());
  });
  const double timeout = (wrong_flags ? ParallelOptions() : options.parallel).rank_timeout;
  const std::optional<Outcome> outcome = as_rank(timeout, [&](const Job& job) {
    if (job.rank() > 0) on_stop = nullptr;
    job.together([&] {
      if (wrong_flags) std::rethrow_exception(wrong_flags);
      if (given.ranks.value_or(job.size()) != job.size()) {
        fail_input("--ranks is {}, but the launcher started {}", *given.ranks, job.size());
      }
    });
    return train(given, job, signals, on_stop, console);
  });
  if (!outcome) return;
  if (!outcome->finished) throw Stopped(outcome->message);
  console.print_text(fmt::format("{}\nThe {} is in {}\n", outcome->message,
                                 options.method == Method::Full ? "model" : "adapter",
                                 options.output.string()));
}

}  // namespace graft::cli
