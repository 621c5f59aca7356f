#include "formats/hub.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/units.h"
#include "formats/hub_cache.h"
#include "formats/hub_client.h"
#include "formats/model_files.h"

namespace graft {
namespace {

using Names = std::vector<std::string>;

/// The first of these variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return {};
}

Path path_variable(std::initializer_list<const char*> names, const Path& fallback) {
  std::string value = variable(names);
  if (value == "~" || value.starts_with("~/")) value.replace(0, 1, variable({"HOME"}));
  return value.empty() ? fallback : Path(value);
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return text;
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

bool is_repository(std::string_view name) {
  const auto is_part = [](std::string_view part) {
    const auto allowed = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
    };
    constexpr std::size_t kMaxLength = 96;
    return !part.empty() && part.size() <= kMaxLength && part[0] != '.' &&
           part.find("--") == std::string_view::npos && std::ranges::all_of(part, allowed);
  };
  const std::size_t slash = name.find('/');
  return slash != std::string_view::npos && is_part(name.substr(0, slash)) &&
         is_part(name.substr(slash + 1));
}

Names names_of(const HubListing& listing) {
  Names names;
  for (const auto& [name, file] : listing) names.push_back(name);
  return names;
}

/// Everything needed but the weights themselves, whose names the index among these may give.
Names small_files(const std::string& repository, const HubListing& listing, ModelFiles files) {
  const Names all = names_of(listing);
  const bool sharded = !listing.contains(kWeightsFile) && listing.contains(kWeightsIndexFile);
  const bool has_config = listing.contains("config.json");
  if (!listing.contains(kWeightsFile) && !sharded && (files == ModelFiles::All || !has_config)) {
    refuse_missing_weights(repository, all);
  }
  if (!has_config) fail_input("{} has no config.json, so it is not a model", repository);
  Names names = select_settings_files(all);
  if (files == ModelFiles::All && sharded) names.emplace_back(kWeightsIndexFile);
  return names;
}

Names weight_files(const HubListing& listing, const Path& snapshot) {
  if (listing.contains(kWeightsFile)) return {kWeightsFile};
  Names names;
  for (const auto& [shard, tensors] : read_weights_index(snapshot / kWeightsIndexFile)) {
    names.push_back(shard);
  }
  return names;
}

/// The last snapshot fetched, if it has every file needed.
std::optional<Path> complete_snapshot(const HubCache& cache, const std::string& repository,
                                      ModelFiles files) {
  const std::optional<std::string> commit = cache.main_commit();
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
    const bool complete = has_all(small_files(repository, listing, files)) &&
                          (files != ModelFiles::All || has_all(weight_files(listing, snapshot)));
    return complete ? std::optional(snapshot) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

/// Brings files of one commit into its snapshot.
struct SnapshotFetcher {
  const std::string& repository;
  const std::string& commit;
  const HubListing& listing;
  const HubCache& cache;
  HubClient& client;
  Reporter& reporter;

  const HubFile& checked(const std::string& name) const {
    if (!stays_inside(name)) fail("the hub lists '{:.200}', which leaves the model's folder", name);
    const auto found = listing.find(name);
    if (found == listing.end()) {
      fail_input("{}: the index lists the shard {:.200}, which the hub does not have", repository,
                 name);
    }
    if (!found->second.has_valid_hash()) {
      fail_input("the hub gives no valid hash for {:.200} of {}; if it is gated, set HF_TOKEN",
                 name, repository);
    }
    return found->second;
  }

  void check_space(const Path& snapshot, const Names& names) const {
    std::uint64_t needed = 0;
    for (const std::string& name : names) {
      needed += cache.bytes_to_download(listing.at(name));
    }
    make_folder(snapshot);
    std::error_code error;
    const std::filesystem::space_info disk = space(snapshot, error);
    // Some network file systems report a capacity of 0.
    if (!error && disk.capacity > 0 && disk.available < needed) {
      fail("{} needs {} more, but the disk of {} has {} free; make room or set HF_HOME", repository,
           format_bytes(needed), snapshot.string(), format_bytes(disk.available));
    }
  }

  void fetch(Names names, const std::string& task) const {
    const Path snapshot = cache.snapshot(commit);
    std::erase_if(names,
                  [&](const std::string& name) { return holds(snapshot / name, checked(name)); });
    if (names.empty()) return;
    check_space(snapshot, names);

    std::uint64_t total = 0;
    for (const std::string& name : names) total += listing.at(name).size;
    const auto report = [&](std::uint64_t bytes) {
      reporter.progress(task, static_cast<double>(bytes), static_cast<double>(total),
                        fmt::format("{} of {}", format_bytes(bytes), format_bytes(total)));
    };
    std::uint64_t done = 0;
    for (const std::string& name : names) {
      const HubFile& file = listing.at(name);
      const FileDescriptor lock = cache.lock(file, reporter);
      if (!holds(snapshot / name, file) && !holds(cache.blob(file), file)) {
        PartialBlob blob(cache.blob(file), file);
        client.download(commit, name, file.size, blob, [&] {
          if (done + blob.size() < total) report(done + blob.size());
        });
      }
      if (!holds(snapshot / name, file)) cache.link(file, snapshot / name);
      done += file.size;
    }
    report(total);
  }
};

Path download_snapshot(const std::string& repository, const std::string& commit, ModelFiles files,
                       const HubSettings& settings, Reporter& reporter) {
  const HubCache cache(settings.cache, repository);
  HubClient client(settings, repository, reporter);
  const std::optional<HubListing> saved = read_listing(cache.listing(commit));
  const HubListing listing = saved ? *saved : client.listing(commit);
  Path snapshot = cache.snapshot(commit);

  const SnapshotFetcher fetcher{repository, commit, listing, cache, client, reporter};
  fetcher.fetch(small_files(repository, listing, files), "Downloading settings");
  if (files == ModelFiles::All) {
    fetcher.fetch(weight_files(listing, snapshot), "Downloading weights");
  }
  // Last, so that a download that stops half way leaves the earlier snapshot in use.
  try {
    if (!saved) write_listing(cache.listing(commit), listing);
    cache.set_main_commit(commit);
  } catch (const Error& error) {
    reporter.warning(fmt::format("{}; this copy may not be found offline", error.what()));
  }
  return snapshot;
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
  const std::string offline = lower_case(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  if (!settings.offline) settings.http.bearer_token = find_token(home);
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
  if (!is_repository(name)) {
    fail_input("cannot open '{}': {}; a model is a folder, or a hub name spelled org/name", name,
               error.message());
  }
  return fetch_snapshot(name, files, HubSettings::from_environment(), reporter);
}

Path fetch_snapshot(const std::string& repository, ModelFiles files, const HubSettings& settings,
                    Reporter& reporter) {
  ensure(is_repository(repository), "a repository's name to be org/name");
  const std::optional<Path> cached =
      complete_snapshot(HubCache(settings.cache, repository), repository, files);
  if (settings.offline) {
    if (cached) return *cached;
    fail_input(
        "{} is not a folder here, and {} has no complete copy of it; unset HF_HUB_OFFLINE to "
        "download it",
        repository, settings.cache.string());
  }

  // With a copy at hand, a hub that does not answer is not worth waiting for.
  HubSettings asking = settings;
  if (cached) {
    asking.attempts = 1;
    asking.http.stall_timeout = std::min(asking.http.stall_timeout, std::chrono::seconds(5));
  }
  std::string commit;
  try {
    commit = HubClient(asking, repository, reporter).main_commit();
  } catch (const Error& error) {
    if (!cached) throw;
    const std::string_view message = error.what();
    reporter.warning(fmt::format("using the cached copy of {}, which may be out of date: {}",
                                 repository, message.substr(0, message.rfind("; check"))));
    return *cached;
  }
  return download_snapshot(repository, commit, files, settings, reporter);
}

}  // namespace graft
