#pragma once

#include <optional>

#include "cli/common_flags.h"
#include "graft/checkpoint.h"
#include "native/channel.h"

namespace graft::python {

/// Options are the command's flags, so that both have one table and the same checks.
using Words = std::vector<std::string>;

/// A model with its adapter. Results are JSON text.
class Session {
 public:
  void open(Channel& channel, Words words);
  void close();

  /// `prompt` is JSON: a list of messages, or raw text. Posts the answer in "text" events.
  void stream(Channel& channel, const std::string& prompt, Words words);
  std::string answer_rows(Channel& channel, Words words);
  std::string evaluate(Channel& channel, Words words, bool logprobs);
  std::string write(Channel& channel, Words words);
  GgufView view(Channel& channel, Words words);

 private:
  std::string with_engine(const std::function<Json(Engine&)>& work);

  Relay relay_;
  EngineOptions options_;
  std::optional<Model> model_;
  /// Made on first need, since an export and a view need none.
  std::optional<Engine> engine_;
};

}  // namespace graft::python
