#pragma once

// A rule ties some keys of a GGUF file to some keys of config.json, in both directions. GGUF keys
// are given without the architecture that they begin with.

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "families/config.h"
#include "families/model_spec.h"
#include "formats/gguf.h"
#include "platform/error.h"

namespace graft {

/// From a model to its GGUF metadata.
struct GgufWriting {
  const ModelSpec& spec;
  /// The text model's.
  const Config& config;
  std::string architecture;

  GgufMetadata metadata;
  /// Tensors that the converter computes from the config.
  std::map<std::string, std::vector<float>> tables;
  /// A sliding window that the file holds and llama.cpp does not follow, or 0.
  Index ignored_window = 0;
  /// Whatever else llama.cpp will make of the file, in whole sentences.
  std::vector<std::string> warnings;

  void set(std::string_view key, GgufValue value);
  void set_size(std::string_view key, Index value) { set(key, GgufValue::u32(value)); }
  void set_number(std::string_view key, double value) { set(key, GgufValue::f32(value)); }

  const AttentionSpec& attention(std::size_t block) const;
  /// It may run beside experts.
  const DenseFeedForwardSpec& feed_forward(std::size_t block = 0) const;
  /// The first block's that has them. Both throw InputError if none does.
  const AttentionSpec& attention() const;
  const ExpertsSpec& experts() const;
  /// Throws InputError, since no block `lack`, such as "has experts".
  [[noreturn]] void refuse_layers(std::string_view lack) const;
};

/// From a GGUF file to a config.json. It notes what was read, since a key that no rule reads may
/// change the mathematics.
class GgufReading {
 public:
  GgufReading(const Gguf& file, std::string architecture);

  bool has(std::string_view key);
  /// A whole number from 0 to Config::kMaxSize. Without a fallback the key is required.
  Index size(std::string_view key, std::optional<Index> fallback = {});
  double number(std::string_view key, std::optional<double> fallback = {});
  std::string text(std::string_view key, std::string_view fallback);
  /// What `number` gives from now on if the file lacks the key.
  void assume(std::string_view key, double value) { assumed_[std::string(key)] = value; }
  /// From now on `number` gives this, whatever the file says.
  void correct(std::string_view key, double value) { corrected_[std::string(key)] = value; }
  /// One value for each block, from a list or from one value for all.
  std::vector<Index> per_block(std::string_view key, std::optional<Index> fallback = {});
  /// The same, where config.json has one size for all.
  Index uniform(std::string_view key, std::optional<Index> fallback = {});
  bool is_list(std::string_view key);
  /// Empty if the file lacks the key.
  std::vector<Index> sizes(std::string_view key);
  /// Without those after them that predict further tokens, and with them.
  Index blocks();
  Index stored_blocks();
  /// Whether the file has "blk.N.`name`" for any of the model's blocks.
  bool any_block_has(std::string_view name);
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

  const Gguf& file() const { return file_; }
  /// A vector of `count` positive numbers, or none if the file lacks that tensor.
  std::vector<double> table(const std::string& name, Index count);

  using Value = std::variant<std::nullptr_t, bool, Index, double, std::string_view,
                             std::vector<Index>, std::vector<double>, std::vector<std::string>>;
  /// `key` is a config key, or a path of them joined by dots.
  void set(std::string_view key, const Value& value);

  /// Throws InputError for a key of this architecture that no rule has read.
  Config finish() const;
  const std::set<std::string>& tables_read() const { return tables_read_; }

 private:
  std::string note(std::string_view key);

  const Gguf& file_;
  std::string prefix_;
  std::shared_ptr<Json> config_;
  std::set<std::string, std::less<>> keys_read_;
  std::set<std::string> tables_read_;
  std::map<std::string, double, std::less<>> assumed_;
  std::map<std::string, double, std::less<>> corrected_;
};

/// Either may be null.
struct GgufRule {
  void (*write)(GgufWriting& out);
  void (*read)(GgufReading& in);
};

}  // namespace graft
