#include "formats/hub_dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>

#include "formats/hub_snapshot.h"
#include "formats/model_files.h"
#include "platform/error.h"

namespace graft {
namespace {

struct ConvertedSplit {
  std::vector<std::string> files;
  bool is_partial = false;
};

using ConvertedConfig = std::map<std::string, ConvertedSplit>;

// The branch holds CONFIG/SPLIT/0000.parquet. SPLIT has `partial-` before it where the hub stopped
// at 5 GB, and `-part0` and so on after it where there are more than 10,000 files.
std::map<std::string, ConvertedConfig> converted_configs(const HubListing& listing) {
  constexpr std::string_view kPartial = "partial-";
  constexpr std::string_view kPart = "-part";
  std::map<std::string, ConvertedConfig> configs;
  for (const auto& [name, file] : listing) {
    if (!name.ends_with(".parquet") || std::ranges::count(name, '/') != 2) continue;
    const std::size_t slash = name.find('/');
    std::string split = name.substr(slash + 1, name.rfind('/') - slash - 1);
    const bool is_partial = split.starts_with(kPartial);
    if (is_partial) split.erase(0, kPartial.size());
    const std::size_t number = split.find_last_not_of("0123456789") + 1;
    if (number < split.size() && split.substr(0, number).ends_with(kPart)) {
      split.resize(number - kPart.size());
    }
    ConvertedSplit& converted = configs[name.substr(0, slash)][split];
    converted.files.push_back(name);
    converted.is_partial = converted.is_partial || is_partial;
  }
  return configs;
}

template <class Value>
std::string list_keys(const std::map<std::string, Value>& choices) {
  constexpr std::size_t kMaxChoices = 40;
  std::vector<std::string> names;
  for (const auto& [name, value] : choices) {
    if (names.size() < kMaxChoices) names.push_back(name.substr(0, 100));
  }
  return fmt::format("{}{}", fmt::join(names, ", "), choices.size() > kMaxChoices ? ", ..." : "");
}

struct WantedSplit {
  HubRepository repository;
  /// Empty for the only one, or the one named `default`.
  std::string config;
  std::string split;

  std::vector<std::string> files_in(const HubListing& listing) const {
    const std::string& name = repository.name;
    const std::string way_out = fmt::format(
        "fetch its own files with `hf download {} --repo-type dataset --local-dir DIR`, and name "
        "DIR",
        name);
    const std::map<std::string, ConvertedConfig> configs = converted_configs(listing);
    if (configs.empty()) fail_input("the hub has no Parquet files for hf:{}; {}", name, way_out);
    const auto chosen = config.empty() && configs.size() == 1
                            ? configs.begin()
                            : configs.find(config.empty() ? "default" : config);
    if (chosen == configs.end()) {
      fail_input("hf:{0} has {1}; name one of {2}, as in hf:{0}:{3:.100}", name,
                 config.empty() ? "several configs" : fmt::format("no config '{:.100}'", config),
                 list_keys(configs), configs.begin()->first);
    }
    const auto found = chosen->second.find(split);
    if (found == chosen->second.end()) {
      fail_input(
          "hf:{}:{:.100} has no split '{:.100}'; name one of {} with @split (@eval-split for "
          "validation)",
          name, chosen->first, split, list_keys(chosen->second));
    }
    if (found->second.is_partial) {
      fail_input("the hub has converted only a part of hf:{} to Parquet; {}", name, way_out);
    }
    return found->second.files;
  }

  std::vector<HubDataFile> place_in(const Path& snapshot, const HubListing& listing) const {
    std::vector<HubDataFile> files;
    for (const std::string& name : files_in(listing)) {
      files.push_back({snapshot / name, repository.name + "/" + name,
                       static_cast<std::int64_t>(listing.at(name).size)});
    }
    return files;
  }
};

// Only the listing can tell whether the cache has every shard.
std::optional<std::vector<HubDataFile>> cached_split(const WantedSplit& wanted,
                                                     const HubSettings& settings) {
  const HubCache cache(settings.cache, wanted.repository);
  const std::optional<std::string> commit = cache.branch_commit();
  const std::optional<HubListing> listing =
      commit ? read_listing(cache.listing(*commit)) : std::nullopt;
  if (!listing) return std::nullopt;
  const Path snapshot = cache.snapshot(*commit);
  try {
    for (const std::string& name : wanted.files_in(*listing)) {
      if (!stays_inside(name) || !holds(snapshot / name, listing->at(name))) return std::nullopt;
    }
  } catch (const InputError&) {
    // A newer commit may have what this one lacks.
    if (settings.offline) throw;
    return std::nullopt;
  }
  return wanted.place_in(snapshot, *listing);
}

}  // namespace

std::vector<HubDataFile> fetch_dataset(const std::string& name, const std::string& split,
                                       const HubSettings& settings, Reporter& reporter) {
  const std::size_t colon = name.find(':');
  const WantedSplit wanted = {{name.substr(0, colon), true},
                              colon == std::string::npos ? "" : name.substr(colon + 1),
                              split};
  if (!is_repository(wanted.repository.name) || name.ends_with(':')) {
    fail_input("'hf:{:.300}' names no dataset; spell it hf:ORG/NAME or hf:ORG/NAME:CONFIG", name);
  }
  const std::optional<std::vector<HubDataFile>> cached = cached_split(wanted, settings);
  if (settings.offline) {
    if (cached) return *cached;
    fail_input(
        "{} has no complete copy of the split '{:.100}' of hf:{}; unset HF_HUB_OFFLINE to download "
        "it",
        settings.cache.string(), split, name);
  }
  const std::optional<std::string> commit =
      newest_commit(wanted.repository, "hf:" + name, cached.has_value(), settings, reporter);
  if (!commit) return *cached;
  SnapshotFetcher fetcher(wanted.repository, *commit, settings, reporter);
  fetcher.fetch(wanted.files_in(fetcher.listing()), "Downloading data");
  fetcher.finish();
  return wanted.place_in(fetcher.snapshot(), fetcher.listing());
}

}  // namespace graft
