#pragma once

#include <ctime>

#include "server/access.h"
#include "server/adapters/publications.h"
#include "server/openai/answering.h"

namespace graft::server {

/// Answers each request of a connection. Any number of threads may use it at once.
class Routes {
 public:
  /// All must outlive it.
  Routes(const Access& access, AdapterRegistry& adapters, Publications& publications,
         const InferenceLoop& loop, Answering& answering, Reporter& reporter);

  void serve(Connection& connection);

 private:
  struct Call {
    Connection& connection;
    const RequestHead& head;
    /// Of a POST.
    Json& body;
  };

  void dispatch(Connection& connection, const RequestHead& head);
  void count(int status);
  Json describe_model(const std::string& name) const;

  void page(const Call& call);
  void health(const Call& call);
  void metrics(const Call& call);
  void models(const Call& call);
  void model(const Call& call);
  void slots(const Call& call);
  void answer(Api api, const Call& call);
  void chat(const Call& call);
  void complete(const Call& call);
  void load(const Call& call);
  void unload(const Call& call);
  void hello(const Call& call);
  void publish(const Call& call);

  const Access& access_;
  AdapterRegistry& adapters_;
  Publications& publications_;
  const InferenceLoop& loop_;
  Answering& answering_;
  Reporter& reporter_;
  const std::time_t started_ = std::time(nullptr);
  std::mutex mutex_;
  std::map<int, Index> responses_;
};

}  // namespace graft::server
