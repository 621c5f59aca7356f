#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graft/options.h"
#include "graft/reporter.h"

namespace graft {

struct StoreOptions {
  /// Each PEFT folder in it is offered under its own name.
  std::filesystem::path folder;
  /// The bytes of adapters to keep in memory. By default, half of what is free.
  std::optional<std::int64_t> memory_limit;
  Fabric fabric = Fabric::Auto;

  std::string host = "127.0.0.1";
  /// 0 for any free one.
  int port = 8001;
  /// What servers must present.
  std::string key;
  /// Allows a host beyond loopback without a key.
  bool no_auth = false;
  /// The names, beside IP addresses and localhost, by which it may be called without a key.
  std::vector<std::string> allowed_hosts;
};

/// Keeps adapters in memory, from where servers read them by RDMA. It needs no model.
class AdapterStore {
 public:
  /// Takes the port, and reads as many adapters as fit. `reporter` must outlive the store, and be
  /// safe to call from many threads.
  AdapterStore(const StoreOptions& options, Reporter& reporter);
  AdapterStore(AdapterStore&& other) noexcept;
  AdapterStore& operator=(AdapterStore&& other) noexcept;
  ~AdapterStore();

  /// Such as "http://127.0.0.1:8001", for `ServerOptions::peers`.
  std::string url() const;

  /// Answers servers until `stop`.
  void run();

  /// Any thread may call it, also before `run`.
  void stop();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace graft
