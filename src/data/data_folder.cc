#include "data/data_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/json.h"
#include "base/paths.h"
#include "base/strings.h"
#include "data/file_kind.h"
#include "platform/error.h"

namespace graft {
namespace {

struct FolderFile {
  /// From the folder that was named.
  std::string name;
  FileKind kind = FileKind::Other;
  /// Empty if nothing says which it belongs to.
  std::string split;
  /// The split is the one that `save_to_disk` stored it under.
  bool split_is_stated = false;
};

/// Sorts all that lies in a folder by name alone, so that no file is opened twice.
class FolderListing {
 public:
  explicit FolderListing(Path root) : root_(std::move(root)) { walk("", ""); }

  std::vector<FolderFile> files;
  /// Hidden files, and those that describe the data.
  std::vector<std::string> beside;
  std::vector<std::string> unknown;

 private:
  using Entry = std::filesystem::directory_entry;

  static std::map<std::string, Entry> entries_by_name(const Path& folder) {
    std::map<std::string, Entry> entries;
    std::error_code error;
    std::filesystem::directory_iterator entry(folder, error);
    for (; !error && entry != end(entry); entry.increment(error)) {
      entries.emplace(entry->path().filename(), *entry);
    }
    if (error) fail_input("cannot read {}: {}", folder.string(), error.message());
    return entries;
  }

  void walk(const std::string& prefix, const std::string& stated_split) {
    const Path folder = root_ / prefix;
    std::error_code ignored;
    // A link may lead back up, or to a folder that has been listed.
    if (!visited_.insert(canonical(folder, ignored)).second) return beside.push_back(prefix);
    const std::map<std::string, Entry> entries = entries_by_name(folder);
    if (entries.contains("state.json") && add_saved_dataset(prefix, stated_split)) return;
    const bool holds_splits = entries.contains("dataset_dict.json");
    for (const auto& [name, entry] : entries) {
      if (name.starts_with('.')) {
        beside.push_back(prefix + name);
      } else if (entry.is_directory(ignored)) {
        walk(prefix + name + "/", holds_splits ? name : stated_split);
      } else {
        add(prefix, name, entry, stated_split);
      }
      if (files.size() + unknown.size() > kMaxDataFiles) {
        fail_input("{} holds more than the limit of {} files; join them", root_.string(),
                   kMaxDataFiles);
      }
    }
  }

  void add(const std::string& prefix, const std::string& name, const Entry& entry,
           const std::string& stated_split) {
    const std::string path = prefix + name;
    const FileKind kind = kind_of_extension(data_extension(name));
    // Spark keeps its own files so, as _SUCCESS and _temporary/, but _index.md is a document.
    const bool is_internal = (kind == FileKind::Rows || kind == FileKind::Other) &&
                             (path.starts_with('_') || path.find("/_") != std::string::npos);
    std::error_code ignored;
    if (is_internal || describes_data(name)) {
      beside.push_back(path);
    } else if (kind == FileKind::Other || entry.is_other(ignored)) {
      unknown.push_back(path);
    } else {
      files.push_back({path, kind, stated_split, !stated_split.empty()});
    }
  }

  // `save_to_disk` lists its files, and the library may later put caches beside them.
  bool add_saved_dataset(const std::string& prefix, const std::string& stated_split) {
    const Path state = root_ / prefix / "state.json";
    if (!is_present(root_ / prefix / "dataset_info.json")) return false;
    const Json listed = read_json_object(state).value("_data_files", Json());
    if (!listed.is_array()) return false;
    for (const Json& item : listed) {
      const auto name = item.find("filename");
      if (name == item.end() || !name->is_string()) {
        fail_input("{} is damaged: one of its files has no name", state.string());
      }
      files.push_back({prefix + Path(name->get<std::string>()).filename().string(), FileKind::Rows,
                       stated_split, !stated_split.empty()});
    }
    return true;
  }

  Path root_;
  std::set<Path> visited_;
};

bool is_file_of_rows(const FolderFile& file) { return file.kind == FileKind::Rows; }

// A manual may have testing.md and dev/, so documents have splits only beside one named `train`.
void label_splits(std::vector<FolderFile>& files) {
  const auto telling_part = [](const FolderFile& file) {
    const std::string_view name = file.name;
    return file.kind == FileKind::Markup ? name.substr(0, name.rfind('/') + 1) : name;
  };
  const bool documents_have_splits = std::ranges::any_of(
      files, [&](const FolderFile& file) { return path_has_words(telling_part(file), "train"); });
  for (FolderFile& file : files) {
    if (file.split_is_stated || !(is_file_of_rows(file) || documents_have_splits)) continue;
    file.split = split_in_path(telling_part(file));
  }
}

/// With `train` first. Files that name none count as that.
std::vector<std::string> splits_among(const std::vector<FolderFile>& files) {
  std::set<std::string> names;
  for (const FolderFile& file : files) names.insert(file.split.empty() ? "train" : file.split);
  std::vector<std::string> splits(names.begin(), names.end());
  std::ranges::stable_partition(splits, [](const std::string& name) { return name == "train"; });
  return splits;
}

/// Leaves the files of `split` in `files`, and gives the names of the others.
std::vector<std::string> keep_split(const std::string& folder, const std::string& split,
                                    std::vector<FolderFile>& files) {
  const std::string_view meaning = split_meant_by(split);
  // `dev` and `validation` may be two sets, so the very word wins over another of its meaning.
  const auto fit = [&](const FolderFile& file) {
    if (file.split_is_stated) return file.split == split ? 3 : 0;
    const bool agrees = meaning.empty() || file.split == meaning;
    if (agrees && path_has_words(file.name, split)) return 3;
    if (agrees && !meaning.empty()) return meaning == "train" ? 3 : 2;
    return file.split.empty() && meaning == "train" ? 1 : 0;
  };
  int best = 0;
  for (const FolderFile& file : files) best = std::max(best, fit(file));
  if (best == 0) {
    fail_input("{} has no file for the split '{:.100}'; it has {}", folder, split,
               list_files(splits_among(files)));
  }
  std::vector<std::string> others;
  std::erase_if(files, [&](const FolderFile& file) {
    if (fit(file) != best) others.push_back(file.name);
    return fit(file) != best;
  });
  return others;
}

/// A quoted pattern for all files of `folder` that end as `name` does.
std::string pattern_like(const std::string& folder, const std::string& name) {
  std::string ending = Path(name).extension();
  if (lower_case(ending) == ".gz") ending.insert(0, Path(name).stem().extension());
  return fmt::format("'{}'", (Path(folder) / "**" / ("*" + ending)).string());
}

void refuse_several_splits(const std::string& folder, const std::vector<FolderFile>& files) {
  const std::vector<std::string> splits = splits_among(files);
  if (splits.size() < 2) return;
  const auto held_out = std::ranges::find(files, splits.back(), &FolderFile::split);
  fail_input(
      "{} has the splits {}; name one, as in @split={} (@eval-split for @eval-data). To read "
      "{} with the rest, name {}",
      folder, list_files(splits), splits.front(), held_out->name,
      pattern_like(folder, held_out->name));
}

void refuse_rows_beside_documents(const std::string& folder, const std::vector<FolderFile>& files) {
  const auto rows = std::ranges::find_if(files, is_file_of_rows);
  const auto document = std::ranges::find_if_not(files, is_file_of_rows);
  if (rows == files.end() || document == files.end()) return;
  fail_input(
      "{} holds rows, as in {}, beside documents, as in {}; name {} for the rows or {} "
      "@split-by=file for the documents, or add @split-by=file to read both",
      folder, rows->name, document->name, pattern_like(folder, rows->name),
      pattern_like(folder, document->name));
}

void refuse_copies(const std::string& folder, const std::vector<FolderFile>& files) {
  std::map<std::string_view, const FolderFile*> stems;
  for (const FolderFile& file : files) {
    if (!is_file_of_rows(file)) continue;
    const std::size_t dot = lower_case(file.name).rfind(data_extension(file.name));
    const auto [first, is_new] = stems.emplace(std::string_view(file.name).substr(0, dot), &file);
    if (is_new) continue;
    fail_input("{} holds {} and {}, which may be the same rows; name the files, or {}", folder,
               first->second->name, file.name, pattern_like(folder, file.name));
  }
}

}  // namespace

std::vector<std::string> choose_folder_files(const std::string& folder, const DataOptions& options,
                                             Reporter& reporter) {
  FolderListing listing(folder);
  std::vector<FolderFile>& files = listing.files;
  if (files.empty() && !listing.unknown.empty()) {
    fail_input(
        "{} holds no file that is named as data is (.jsonl, .csv, .parquet, .txt, .md and so on), "
        "only {}; to read such files, name {}, with @split-by=file if each is a document",
        folder, list_files(listing.unknown), pattern_like(folder, listing.unknown.front()));
  }
  if (files.empty()) {
    fail_input("{} holds no data files{}", folder,
               listing.beside.empty() ? "" : ", only " + list_files(listing.beside));
  }
  label_splits(files);
  std::vector<std::string> other_splits;
  if (options.split.empty()) {
    refuse_several_splits(folder, files);
  } else {
    other_splits = keep_split(folder, options.split, files);
  }
  if (options.split_by == SplitBy::Auto) refuse_rows_beside_documents(folder, files);
  refuse_copies(folder, files);

  if (!other_splits.empty()) {
    reporter.notice(fmt::format("{}: left out what is not of the split '{}': {}", folder,
                                options.split, list_files(other_splits)));
  }
  if (!listing.beside.empty()) {
    reporter.notice(fmt::format("{}: left out what is hidden or describes the data: {}", folder,
                                list_files(listing.beside)));
  }
  if (!listing.unknown.empty()) {
    reporter.warning(fmt::format(
        "{}: left out what is not named as rows or text are: {}; name a file to have it read",
        folder, list_files(listing.unknown)));
  }
  std::vector<std::string> paths;
  for (const FolderFile& file : files) paths.push_back(Path(folder) / file.name);
  return paths;
}

}  // namespace graft
