#pragma once

#include <optional>

#include <map>
#include "graft/checkpoint.h"
#include "graft/policy.h"
#include "native/channel.h"
#include "native/keywords.h"

namespace graft::python {

/// A model with its adapter. Results are JSON text.
class Session {
 public:
  void open(Channel& channel, const Keywords& keywords);
  void close();

  /// `prompt` is JSON: a list of messages, or raw text. Posts the answer in "text" events.
  void stream(Channel& channel, const std::string& prompt, const Keywords& keywords);
  std::string answer_rows(Channel& channel, const Data& rows, const Keywords& keywords);
  std::string evaluate(Channel& channel, const Data& data, const Keywords& keywords, bool logprobs);
  std::string write(Channel& channel, const Keywords& keywords);
  GgufView view(Channel& channel, const Keywords& keywords);

  // The training verbs (session_policies.cc). A policy is known by its number, and the model by 0.

  /// Later calls are for this one.
  void select(int policy) { selected_ = policy; }
  int new_adapter(Channel& channel, const Keywords& keywords);
  int load_adapter(Channel& channel, const std::filesystem::path& path);
  void drop(int policy) { policies_.erase(policy); }

  RowValues logprobs(Channel& channel, const Data& rows, const Keywords& keywords);
  /// For each policy: its rows, and whether Python has a loss for it.
  using Tasks = std::vector<std::tuple<int, Data, bool>>;
  std::vector<std::pair<double, RowValues>> forward_backward(Channel& channel, const Tasks& tasks,
                                                             const Keywords& keywords);
  double optim_step(Channel& channel, const Keywords& keywords);
  std::string sample(Channel& channel, const Data& rows, std::int64_t n, const Keywords& keywords);
  void save(Channel& channel, const std::filesystem::path& folder);

 private:
  Engine& base_engine();
  Policy& policy(int number);
  std::string with_engine(const std::function<Json(Engine&)>& work);

  Relay relay_;
  EngineOptions options_;
  std::optional<Model> model_;
  /// Made on first need, since an export and a view need none.
  std::optional<Engine> engine_;
  std::map<int, Policy> policies_;
  int policies_made_ = 0;
  int selected_ = 0;
};

}  // namespace graft::python
