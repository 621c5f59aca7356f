#include "api/base_model.h"

#include <algorithm>

#include "adapters/gguf_adapter.h"
#include "adapters/peft_config.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/paths.h"
#include "platform/error.h"
#include "train/checkpoints/run_folder.h"
#include "weights/identity.h"

namespace graft {
namespace {

bool holds_model(const Path& path) { return is_file(path / "config.json") || is_gguf_file(path); }

std::optional<BaseRecord> recorded_base(const Path& adapter) {
  if (std::optional<UsageRecord> record = UsageRecord::read(adapter); record && record->base) {
    return std::move(record->base);
  }
  if (!is_file(adapter / kAdapterConfigFile)) return std::nullopt;
  const Json config = read_json_object(adapter / kAdapterConfigFile);
  const Json name = config.value("base_model_name_or_path", Json());
  if (!name.is_string() || name.get_ref<const std::string&>().empty()) return std::nullopt;
  return BaseRecord{.name = name};
}

bool is_base(const BaseRecord& base, const Path& place) try {
  Reporter silent;
  const ModelWeights model = ModelWeights::open(place, silent);
  return base.identity.empty() ? base.fingerprint == model.fingerprint()
                               : !identity_mismatch(base.identity, model);
} catch (const InputError&) {
  return false;
}

// A relative name began at the run's working folder, which most often lies above the adapter.
std::optional<Path> find_on_disk(const BaseRecord& base, const Path& adapter) {
  std::vector<Path> found;
  const auto look = [&](const Path& place) {
    const auto is_it = [&](const Path& other) { return is_same_file(place, other); };
    if (is_present(place) && holds_model(place) && std::ranges::none_of(found, is_it)) {
      found.push_back(place);
    }
  };
  look(base.path);
  for (Path above = canonical(adapter); above != above.parent_path();) {
    above = above.parent_path();
    look(above / base.name);
  }
  look(base.name);
  if (found.empty()) return std::nullopt;
  if (found.size() == 1) return found.front();
  const auto right =
      std::ranges::find_if(found, [&](const Path& place) { return is_base(base, place); });
  return right != found.end() ? *right : found.front();
}

// Only to compare with, so nothing is downloaded, and a copy that does not open is none.
std::optional<ModelWeights> open_local_copy(const BaseRecord& base, const Path& adapter) try {
  Reporter silent;
  if (const std::optional<Path> path = find_on_disk(base, adapter)) {
    return ModelWeights::open(*path, silent);
  }
  HubSettings offline = HubSettings::from_environment();
  offline.offline = true;
  return ModelWeights::open(fetch_model(base.name, ModelFiles::All, offline, silent), silent);
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace

Path ModelPlace::adapter_or(const Path& given, std::string_view flag) const {
  if (adapter.empty()) return given;
  if (given.empty() || given == adapter || is_same_file(given, adapter)) return adapter;
  fail_input("{} is an adapter already, so {} cannot add another; name its base, {}, as the model",
             adapter.string(), flag, name);
}

ModelPlace locate_result(const std::string& name, ModelFiles files, Reporter& reporter) {
  const Path path = locate_model(name, files, reporter);
  const bool is_adapter =
      is_gguf_adapter(path) || (is_adapter_folder(path) && !is_present(path / "config.json"));
  if (!is_adapter) {
    refuse_model_in_shards(path);
    return {name, path};
  }
  const std::optional<BaseRecord> base = recorded_base(path);
  const std::string way_out = format_message("name the base as the model, with @adapter={}", name);
  if (!base) fail_input("{} is an adapter that does not name its base; {}", name, way_out);
  if (const std::optional<Path> found = find_on_disk(*base, path)) {
    const bool name_holds = base->on_hub || is_same_file(base->name, *found);
    return {name_holds ? base->name : found->string(), *found, path};
  }
  if (!base->path.empty() && !base->on_hub) {
    fail_input("{} is an adapter, and its base was not found at {}; {}", name, base->path.string(),
               way_out);
  }
  try {
    return {base->name, locate_model(base->name, files, reporter), path};
  } catch (const InputError& error) {
    fail_input("{} is an adapter, and its base was not found; {} ({})", name, way_out,
               error.what());
  }
}

void BaseCheck::check(const Path& adapter) const {
  const std::optional<BaseRecord> base = allow_other_base_ ? std::nullopt : recorded_base(adapter);
  if (!base) return;
  // Without an identity, the base itself is the best witness.
  if (base->identity.empty() && base->fingerprint != model_.fingerprint()) {
    const std::optional<ModelWeights> copy = open_local_copy(*base, adapter);
    if (copy && base->fingerprint.value_or(copy->fingerprint()) == copy->fingerprint()) {
      if (is_same_file(copy->path(), model_.path())) return;
      return check_identity(model_identity(*copy), *base, adapter.string());
    }
  }
  check(*base, adapter.string());
}

void BaseCheck::check(const BaseRecord& base, const std::string& source) const {
  if (allow_other_base_) return;
  // A base that has lost its record on the way is still known by its identity.
  if (!merged_.empty() && merged_ != base.merged &&
      (base.identity.empty() ? base.fingerprint && base.fingerprint != model_.fingerprint()
                             : base.identity != model_identity(model_))) {
    refuse(base, source, "an adapter has been merged into it");
  }
  if (!base.identity.empty()) return check_identity(base.identity, base, source);
  if (!base.fingerprint || base.fingerprint == model_.fingerprint()) return;
  // A fingerprint changes with the type and the file format, and so cannot judge such a copy.
  if (model_.gguf() != nullptr || model_.has_quantized_weights() || base.name.ends_with(".gguf")) {
    return;
  }
  refuse(base, source, "its weights or its config differ");
}

void BaseCheck::check_identity(const std::string& identity, const BaseRecord& base,
                               const std::string& source) const {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t hash = hash_text(identity);
  if (passed_.contains(hash)) return;
  std::optional<std::string> difference;
  try {
    difference = identity_mismatch(identity, model_);
  } catch (const InputError& error) {
    fail_input("{}: {}", source, error.what());
  }
  if (difference) refuse(base, source, *difference);
  passed_.insert(hash);
}

void BaseCheck::refuse(const BaseRecord& base, const std::string& source,
                       std::string_view difference) const {
  fail_input(
      "{} was trained on {:.200}, and {} is another model: {}. Use that base or a quantised copy "
      "of it, or add @allow-other-base",
      source, base.name, model_.path().string(), difference);
}

}  // namespace graft
