#pragma once

#include <chrono>
#include <vector>

#include "backend/backend.h"

namespace graft {

struct Experts;
struct ExpertsBackward;

/// What the GEMMs of an operation need, whatever a backend does beside or twice.
struct Work {
  double flops = 0;
  /// Sets apart operations of one type whose speeds differ.
  std::string_view kind;
  /// Whether most of it is multiplied in int8 or FP8.
  bool low_precision = false;
};

Work work_of(const Matmul& op);
Work work_of(const Attention& op);
Work work_of(const AttentionBackward& op);
Work work_of(const Experts& op);
Work work_of(const ExpertsBackward& op);

/// Adds up the time of each kind of operation.
class Profile {
 public:
  struct Entry {
    /// The signature of a function whose template argument is the operation's type.
    const char* signature = nullptr;
    Work work;
    std::int64_t calls = 0;
    double seconds = 0;

    /// "attention backward".
    std::string name() const;
  };

  /// Waits for the device, so that the time is this operation's alone.
  template <class Op>
  void run(Backend& backend, const Op& op) {
    Work work;
    if constexpr (requires { work_of(op); }) work = work_of(op);
    backend.finish();
    const auto start = std::chrono::steady_clock::now();
    backend.run(op);
    backend.finish();
    add(static_cast<const char*>(__PRETTY_FUNCTION__), work,
        std::chrono::steady_clock::now() - start);
  }

  /// The kind of work that is in 8 bits, such as "int8".
  void name_low_precision(const char* name) { low_precision_name_ = name; }

  std::span<const Entry> entries() const { return entries_; }

 private:
  void add(const char* signature, Work work, std::chrono::duration<double> time);

  std::vector<Entry> entries_;
  const char* low_precision_name_ = "bytes";
};

/// Runs an operation under the backend's profile, if it has one.
template <class Op>
void run_profiled(Backend& backend, const Op& op) {
  if (backend.profile() == nullptr) return backend.run(op);
  backend.profile()->run(backend, op);
}

}  // namespace graft
