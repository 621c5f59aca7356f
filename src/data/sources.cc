#include "data/sources.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/paths.h"
#include "data/data_folder.h"
#include "data/encoding.h"
#include "data/file_kind.h"
#include "formats/hub_dataset.h"
#include "platform/error.h"
#include "platform/file_pattern.h"
#include "platform/open_file.h"

namespace graft {
namespace {

constexpr std::string_view kHubDataPrefix = "hf:";

class SourceFinder {
 public:
  SourceFinder(const DataOptions& options, Reporter& reporter)
      : options_(options), reporter_(reporter) {
    if (const std::string* contents = options.contents.get()) {
      files_.push_back({"", data_names(options).front(), false, std::ssize(*contents), contents});
    }
  }

  void add(const std::string& path) {
    if (path == "-") return add_unless_seen({path, "standard input"});
    if (is_hub_data(path)) return add_hub_dataset(path);
    if (is_present(path) || !is_file_pattern(path)) return add_local(path);
    const std::vector<std::string> matches = expand_file_pattern(path);
    if (matches.empty()) fail_input("cannot read {}: no file matches it", path);
    for (const std::string& match : matches) add_local(match);
  }

  std::vector<DataFile> finish(const std::string& name) && {
    if (!repeated_.empty()) {
      reporter_.warning(
          fmt::format("{}: read only once, though named again: {}", name, list_files(repeated_)));
    }
    warn_of_doubtful_files(name);
    return std::move(files_);
  }

 private:
  void add_hub_dataset(const std::string& path) {
    const std::string split = options_.split.empty() ? "train" : options_.split;
    for (const HubDataFile& file : fetch_dataset(path.substr(kHubDataPrefix.size()), split,
                                                 HubSettings::from_environment(), reporter_)) {
      add_unless_seen(
          {file.path, fmt::format("{}{}", kHubDataPrefix, file.name), false, file.bytes});
    }
  }

  void add_local(const std::string& path) {
    if (!is_folder(path)) return add_file({path, path});
    for (const std::string& file : choose_folder_files(path, options_, reporter_)) {
      add_file({file, file, true});
    }
  }

  // Each is looked at now, so that a slip in the last name does not wait for all the others.
  void add_file(DataFile file) {
    const FileStatus status = status_of(file.path);
    if (!status.exists) {
      const std::string cause = errno_text();
      const bool may_be_on_hub = is_repository(file.path) && data_extension(file.path).empty();
      fail_input("cannot read {}: {}{}", file.name, cause,
                 may_be_on_hub ? "; a dataset on the hub is spelled hf:" + file.path : "");
    }
    if (status.is_regular) file.bytes = status.size;
    const std::string identity = fmt::format("{}:{}", status.device, status.inode);
    add_unless_seen(std::move(file), identity);
  }

  void add_unless_seen(DataFile file, const std::string& identity = "") {
    if (!seen_.insert(identity.empty() ? file.path : identity).second) {
      repeated_.push_back(std::move(file.name));
      return;
    }
    if (files_.size() == kMaxDataFiles) {
      fail_input("the data has more than the limit of {} files; join them", kMaxDataFiles);
    }
    files_.push_back(std::move(file));
  }

  // A shell's `data/*` names the test rows and the README along with the rest.
  void warn_of_doubtful_files(const std::string& name) const {
    const auto split_of = [](const DataFile& file) {
      const bool is_page = kind_of_extension(data_extension(file.path)) == FileKind::Markup;
      return file.in_folder || is_page ? "" : split_in_path(Path(file.path).filename().string());
    };
    const bool has_training = std::ranges::any_of(
        files_, [&](const DataFile& file) { return split_of(file) == "train"; });
    std::vector<std::string> doubtful;
    for (const DataFile& file : files_) {
      const bool is_held_out = has_training && !split_of(file).empty() && split_of(file) != "train";
      if (is_held_out || describes_data(Path(file.path).filename().string())) {
        doubtful.push_back(file.name);
      }
    }
    if (doubtful.empty() || doubtful.size() == files_.size()) return;
    reporter_.warning(
        fmt::format("{}: the data is read together with {}; if that is not meant, name fewer files",
                    name, list_files(doubtful)));
  }

  const DataOptions& options_;
  Reporter& reporter_;
  std::vector<DataFile> files_;
  std::set<std::string> seen_;
  std::vector<std::string> repeated_;
};

}  // namespace

DataSources find_data_files(const DataOptions& options, Reporter& reporter) {
  const std::vector<std::string> paths = data_paths(options);
  const std::string name = data_name(data_names(options));
  if (name.empty()) fail_input("DATA is missing; name a file, a folder or a hub dataset");
  // An unknown encoding is refused before any download.
  const Transcoder trial("", options.encoding);
  SourceFinder finder(options, reporter);
  for (const std::string& path : paths) finder.add(path);
  if (!options.split.empty() && std::ranges::none_of(paths, can_have_splits)) {
    fail_input("@split has no effect on {}: it is for folders and hub datasets; leave it out",
               name);
  }
  std::vector<DataFile> files = std::move(finder).finish(name);
  return {files.size() == 1 ? files.front().name : name, std::move(files)};
}

std::vector<std::string> data_paths(const DataOptions& options) {
  std::vector<std::string> paths;
  if (!options.path.empty() && !options.contents) paths.push_back(options.path);
  paths.insert(paths.end(), options.more_paths.begin(), options.more_paths.end());
  return paths;
}

std::vector<std::string> data_names(const DataOptions& options) {
  std::vector<std::string> names = data_paths(options);
  if (options.contents) names.insert(names.begin(), options.path.empty() ? "data" : options.path);
  return names;
}

std::string data_name(std::span<const std::string> paths) {
  if (paths.empty()) return {};
  const std::string first = paths.front() == "-" ? "standard input" : paths.front();
  return paths.size() == 1 ? first : fmt::format("{} and {} more", first, paths.size() - 1);
}

bool is_hub_data(const std::string& path) {
  return path.starts_with(kHubDataPrefix) && !is_present(path);
}

bool can_have_splits(const std::string& path) {
  return path != "-" && (is_hub_data(path) || is_folder(path));
}

std::string_view split_by_name(SplitBy unit) {
  constexpr std::array kUnitNames = {"auto", "line", "paragraph", "file"};
  return kUnitNames.at(static_cast<std::size_t>(unit));
}

}  // namespace graft
