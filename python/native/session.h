#pragma once

#include <optional>

#include "graft/checkpoint.h"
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

 private:
  std::string with_engine(const std::function<Json(Engine&)>& work);

  Relay relay_;
  EngineOptions options_;
  std::optional<Model> model_;
  /// Made on first need, since an export and a view need none.
  std::optional<Engine> engine_;
};

}  // namespace graft::python
