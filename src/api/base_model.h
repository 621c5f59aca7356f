#pragma once

#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "chat/usage/usage_record.h"
#include "formats/hub.h"
#include "weights/model_weights.h"

// The model that an adapter belongs to.
namespace graft {

/// What the name of a model stands for.
struct ModelPlace {
  /// The model's, which for an adapter is its base's.
  std::string name;
  Path path;
  /// Empty unless the name is an adapter's.
  Path adapter;

  /// `adapter` or `given`, which is the value of `flag`. Throws InputError if there are both.
  Path adapter_or(const Path& given, std::string_view flag) const;
};

/// As `locate_model`, and an adapter's base is found from its record or its config.
ModelPlace locate_result(const std::string& name, ModelFiles files, Reporter& reporter);

/// Refuses adapters that were trained on another model. Any thread may call it.
class BaseCheck {
 public:
  /// `model` must outlive it. `merged` is from its record.
  BaseCheck(const ModelWeights& model, std::string merged, bool allow_other_base)
      : model_(model), merged_(std::move(merged)), allow_other_base_(allow_other_base) {}

  /// For a folder or a GGUF adapter, and for one that has come from another process.
  void check(const Path& adapter) const;
  void check(const BaseRecord& base, const std::string& source) const;

 private:
  void check_identity(const std::string& identity, const BaseRecord& base,
                      const std::string& source) const;
  [[noreturn]] void refuse(const BaseRecord& base, const std::string& source,
                           std::string_view difference) const;

  const ModelWeights& model_;
  std::string merged_;
  bool allow_other_base_;
  mutable std::mutex mutex_;
  /// Hashes of what has passed, since a server checks each version of each adapter.
  mutable std::set<std::uint64_t> passed_;
};

}  // namespace graft
