#pragma once

#include <ctime>

#include "server/access.h"
#include "server/adapters/publications.h"
#include "server/openai/answering.h"

namespace graft::server {

/// Answers each request of a connection. Any number of threads may use it at once.
struct Routes {
  void serve(Connection& connection);

  /// All must outlive it.
  const Access& access;
  AdapterRegistry& adapters;
  Publications& publications;
  const InferenceLoop& loop;
  Answering& answering;
  Reporter& reporter;

  const std::time_t started = std::time(nullptr);
  std::mutex mutex;
  /// How many there have been of each status, under `mutex`.
  std::map<int, Index> responses;
};

}  // namespace graft::server
