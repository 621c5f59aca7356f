#include "formats/hub.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <initializer_list>
#include <optional>
#include <vector>

#include "base/strings.h"
#include "formats/gguf.h"
#include "formats/hub_cache.h"
#include "formats/hub_snapshot.h"
#include "formats/model_files.h"
#include "platform/error.h"
#include "platform/process.h"

namespace graft {
namespace {

using Names = std::vector<std::string>;

/// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (std::string value = environment(name); !value.empty()) return value;
  }
  return {};
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = lower_case(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

Path path_variable(std::initializer_list<const char*> names, const Path& fallback) {
  std::string value = variable(names);
  if (value == "~" || value.starts_with("~/")) value.replace(0, 1, variable({"HOME"}));
  return value.empty() ? fallback : Path(value);
}

std::string find_token(const Path& home) {
  constexpr std::size_t kMaxTokenBytes = 1 << 16;
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const Path file = path_variable({"HF_TOKEN_PATH"}, home / "token");
  std::error_code error;
  if (token.empty() && exists(file, error)) token = read_file(file, kMaxTokenBytes);
  std::erase_if(token, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return token;
}

/// What a hub name asks for.
struct Wanted {
  std::string repository;
  /// Empty for the Hugging Face model.
  std::string gguf;
  ModelFiles files = ModelFiles::All;

  /// Gives nothing unless `name` is spelled org/name or org/name:file.gguf.
  static std::optional<Wanted> parse(const std::string& name, ModelFiles files) {
    const std::size_t colon = name.find(':');
    const std::string repository = name.substr(0, colon);
    if (!is_repository(repository)) return std::nullopt;
    if (colon == std::string::npos) return Wanted{repository, "", files};
    const std::string file = name.substr(colon + 1);
    if (!has_gguf_ending(file) || !stays_inside(file)) {
      fail_input(
          "'{:.300}' names no GGUF file: give the file's whole name after the colon, as in "
          "{}:model-Q4_K_M.gguf. Without one, a repository of GGUF files lists them",
          name, repository);
    }
    return Wanted{repository, file, ModelFiles::All};
  }

  Path place_in(const Path& snapshot) const { return gguf.empty() ? snapshot : snapshot / gguf; }
};

Names names_of(const HubListing& listing) {
  Names names;
  for (const auto& [name, file] : listing) names.push_back(name);
  return names;
}

/// Everything needed but the weights themselves, whose names the index among these may give.
Names small_files(const Wanted& wanted, const HubListing& listing) {
  const auto& [repository, gguf, files] = wanted;
  if (!gguf.empty()) return {};
  const Names all = names_of(listing);
  const bool sharded = !listing.contains(kWeightsFile) && listing.contains(kWeightsIndexFile);
  const bool has_config = listing.contains("config.json");
  // Many repositories of GGUF files have a config.json, but no tokenizer.
  const bool needs_weights =
      files == ModelFiles::All || !has_config ||
      (!listing.contains("tokenizer.json") && std::ranges::any_of(all, has_gguf_ending));
  if (!listing.contains(kWeightsFile) && !sharded && needs_weights) {
    refuse_missing_weights(repository, all, ':');
  }
  if (!has_config) fail_input("{} has no config.json, so it is not a model", repository);
  Names names = select_settings_files(all);
  if (files == ModelFiles::All && sharded) names.emplace_back(kWeightsIndexFile);
  return names;
}

Names gguf_shards(const Wanted& wanted, const HubListing& listing) {
  if (!listing.contains(wanted.gguf)) {
    const std::string choices = list_gguf_models(wanted.repository + ':', names_of(listing));
    fail_input("{} has no file {:.200}; {}", wanted.repository, wanted.gguf,
               choices.empty() ? "it has no GGUF files, so leave out the colon and what follows"
                               : "name one of these:" + choices);
  }
  Names shards = gguf_shard_names(wanted.gguf);
  for (const std::string& shard : shards) {
    if (listing.contains(shard)) continue;
    fail_input("{} lacks {}, which is part of {}; choose another file", wanted.repository, shard,
               wanted.gguf);
  }
  return shards;
}

Names weight_files(const Wanted& wanted, const HubListing& listing, const Path& snapshot) {
  if (wanted.files != ModelFiles::All) return {};
  if (!wanted.gguf.empty()) return gguf_shards(wanted, listing);
  if (listing.contains(kWeightsFile)) return {kWeightsFile};
  Names names;
  for (const auto& [shard, tensors] : read_weights_index(snapshot / kWeightsIndexFile)) {
    names.push_back(shard);
  }
  return names;
}

/// The last snapshot fetched, if it has every file needed.
std::optional<Path> complete_snapshot(const HubCache& cache, const Wanted& wanted) {
  const std::optional<std::string> commit = cache.branch_commit();
  if (!commit) return std::nullopt;
  const Path snapshot = cache.snapshot(*commit);
  HubListing listing = read_listing(cache.listing(*commit)).value_or(HubListing());
  if (listing.empty()) {
    // huggingface_hub does not always keep a listing. The snapshot then speaks for itself.
    std::error_code error;
    for (const std::string& name : list_model_folder(snapshot)) {
      listing[name].size = file_size(snapshot / name, error);
    }
  }
  const auto has_all = [&](const Names& names) {
    return std::ranges::all_of(names, [&](const std::string& name) {
      return listing.contains(name) && holds(snapshot / name, listing.at(name));
    });
  };
  try {
    const bool complete =
        has_all(small_files(wanted, listing)) && has_all(weight_files(wanted, listing, snapshot));
    return complete ? std::optional(snapshot) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

Path download_snapshot(const Wanted& wanted, const std::string& commit, const HubSettings& settings,
                       Reporter& reporter) {
  SnapshotFetcher fetcher({wanted.repository}, commit, settings, reporter);
  const HubListing& listing = fetcher.listing();
  fetcher.fetch(small_files(wanted, listing), "Downloading settings");
  fetcher.fetch(weight_files(wanted, listing, fetcher.snapshot()), "Downloading weights");
  fetcher.finish();
  return fetcher.snapshot();
}

}  // namespace

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  const Path caches = path_variable({"XDG_CACHE_HOME"}, Path(variable({"HOME"})) / ".cache");
  const Path home = path_variable({"HF_HOME"}, caches / "huggingface");
  settings.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  if (std::string endpoint = variable({"HF_ENDPOINT"}); !endpoint.empty()) {
    if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
      fail_input("HF_ENDPOINT is '{}'; it must begin with https:// or http://", endpoint);
    }
    settings.endpoint = endpoint.erase(endpoint.find_last_not_of('/') + 1);
  }
  settings.offline = is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  settings.withholds_token = is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"});
  if (!settings.offline && !settings.withholds_token) settings.http.bearer_token = find_token(home);
  settings.http.ca_bundle = variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  if (const std::string text = variable({"HF_HUB_DOWNLOAD_TIMEOUT"}); !text.empty()) {
    constexpr int kDay = 86'400;
    int seconds = 0;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, seconds).ptr != end || seconds < 1) {
      fail_input("HF_HUB_DOWNLOAD_TIMEOUT is '{}'; it must be a whole number of seconds", text);
    }
    settings.http.stall_timeout = std::chrono::seconds(std::min(seconds, kDay));
  }
  return settings;
}

Path locate_model(const std::string& name, ModelFiles files, Reporter& reporter) {
  std::error_code error;
  if (exists(status(Path(name), error))) return name;
  const std::optional<Wanted> wanted = Wanted::parse(name, files);
  // models/tiny.gguf is spelled as a repository is, but beside a folder `models` it is a slip.
  std::error_code absent;
  if (!wanted || (wanted->gguf.empty() && has_gguf_ending(name) &&
                  is_directory(Path(name).parent_path(), absent))) {
    fail_input(
        "cannot open '{}': {}; a model is a folder, or a hub name spelled org/name, or a GGUF "
        "file, which on the hub is org/name:file.gguf",
        name, error.message());
  }
  return fetch_model(name, files, HubSettings::from_environment(), reporter);
}

Path fetch_model(const std::string& name, ModelFiles files, const HubSettings& settings,
                 Reporter& reporter) {
  const std::optional<Wanted> wanted = Wanted::parse(name, files);
  ensure(wanted.has_value(), "a hub name");
  const std::string& repository = wanted->repository;
  const std::optional<Path> cached =
      complete_snapshot(HubCache(settings.cache, {repository}), *wanted);
  if (settings.offline) {
    if (cached) return wanted->place_in(*cached);
    fail_input(
        "{} is not a {} here, and {} has no complete copy of it; unset HF_HUB_OFFLINE to "
        "download it",
        name, wanted->gguf.empty() ? "folder" : "file", settings.cache.string());
  }

  const std::optional<std::string> commit =
      newest_commit({repository}, name, cached.has_value(), settings, reporter);
  return wanted->place_in(commit ? download_snapshot(*wanted, *commit, settings, reporter)
                                 : *cached);
}

}  // namespace graft
