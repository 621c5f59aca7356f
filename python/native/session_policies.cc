#include <deque>

#include "base/json.h"
#include "config/groups.h"
#include "native/session.h"
#include "platform/error.h"
#include "train/options.h"

namespace graft::python {
namespace {

class PythonLoss final : public Objective {
 public:
  PythonLoss(Channel& channel, std::size_t task) : channel_(channel), task_(task) {}

  double loss(const RowValues& logprobs, RowValues& gradient) const override {
    Channel::Loss answer = channel_.ask_loss(task_, logprobs);
    gradient = std::move(answer.second);
    return answer.first;
  }

 private:
  Channel& channel_;
  std::size_t task_;
};

}  // namespace

Policy& Session::policy(int number) {
  const auto found = policies_.find(number);
  if (found == policies_.end()) fail_input("the adapter is closed");
  return found->second;
}

int Session::new_adapter(Channel& channel, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  const TrainOptions given = train_options(keywords, relay_).options;
  policies_.emplace(++policies_made_,
                    Policy::create(base_engine(), {given.rank, given.alpha, given.rslora,
                                                   given.targets, given.seed}));
  return policies_made_;
}

int Session::load_adapter(Channel& channel, const std::filesystem::path& path) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  policies_.emplace(++policies_made_, Policy::load(base_engine(), path));
  return policies_made_;
}

RowValues Session::logprobs(Channel& channel, const Data& rows, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  Policy& own = policy(selected_);
  return own.logprobs(own.read_rows(data_options(rows, keywords, relay_)));
}

std::vector<std::pair<double, RowValues>> Session::forward_backward(Channel& channel,
                                                                    const Tasks& tasks,
                                                                    const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  const CrossEntropy cross_entropy;
  std::deque<PythonLoss> losses;
  std::deque<Rows> rows;
  std::vector<Policy::Task> work;
  for (const auto& [number, data, has_loss] : tasks) {
    const Objective* objective = &cross_entropy;
    if (has_loss) objective = &losses.emplace_back(channel, work.size());
    rows.push_back(policy(number).read_rows(data_options(data, keywords, relay_)));
    work.push_back({policy(number), rows.back(), *objective});
  }
  std::vector<std::pair<double, RowValues>> results;
  for (auto& [loss, logprobs] : Policy::forward_backward(work))
    results.emplace_back(loss, std::move(logprobs));
  return results;
}

double Session::optim_step(Channel& channel, const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  const TrainOptions given = train_options(keywords, relay_).options;
  return policy(selected_).optim_step(optimizer_options(given, peak_learning_rate(given)));
}

std::string Session::sample(Channel& channel, const Data& rows, std::int64_t n,
                            const Keywords& keywords) {
  const Relay::Call call(relay_, channel, Relay::OnStop::Throw);
  SamplingOptions sampling{.temperature = 1};
  DataOptions data;
  config::Schema schema;
  config::add_row_options(schema, data);
  config::add_sampling_options(schema, sampling);
  set_keywords(schema, keywords, relay_);
  config::warn_of_unused(schema, sampling, relay_);
  if (data.skip_bad_rows)
    fail_input("sample cannot take @skip-bad-rows, since its result has a place for each prompt");
  rows.put_in(data);
  // To the engine, 0 is no seed.
  if (schema.given("seed")) sampling.seed += 1;

  Policy& own = policy(selected_);
  const GenerateCallbacks callbacks{.before_pass = [&channel] {
    if (channel.stopped()) throw Interrupted();
  }};
  Json samples = Json::array();
  for (const auto& [prompt, answer] : own.sample(own.read_prompts(data), n, sampling, callbacks)) {
    samples.push_back(Json{{"prompt_ids", prompt},
                           {"token_ids", answer.token_ids},
                           {"logprobs", answer.logprobs},
                           {"text", answer.text},
                           {"finish_reason", answer.finish_reason()}});
  }
  return dump_json(samples);
}

void Session::save(Channel& channel, const std::filesystem::path& folder) {
  const Relay::Call call(relay_, channel, Relay::OnStop::GoOn);
  policy(selected_).save(folder);
}

}  // namespace graft::python
