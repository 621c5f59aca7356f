#include "formats/hub_listing.h"

#include "base/json.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kSha1Digits = 40;
constexpr std::size_t kSha256Digits = 64;
constexpr int kListingVersion = 1;

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

[[noreturn]] void refuse_answer(const std::string& url) {
  fail("{} did not answer as a model hub does; check HF_ENDPOINT and any proxy", url);
}

Json parse_answer(std::string_view answer, const std::string& url) {
  try {
    return parse_json(answer, url);
  } catch (const InputError&) {
    refuse_answer(url);
  }
}

std::string text_of(const Json& object, const char* key) {
  const auto value = object.find(key);
  return value != object.end() && value->is_string() ? value->get<std::string>() : "";
}

std::uint64_t size_of(const Json& file, const std::string& source) {
  const auto size = file.find("size");
  if (size == file.end() || !size->is_number_unsigned()) refuse_answer(source);
  return size->get<std::uint64_t>();
}

}  // namespace

bool HubFile::has_valid_hash() const {
  return is_hex(etag(), sha256.empty() ? kSha1Digits : kSha256Digits);
}

bool is_commit(std::string_view text) { return is_hex(text, kSha1Digits); }

std::string parse_commit(std::string_view answer, const std::string& url) {
  std::string commit = text_of(parse_answer(answer, url), "sha");
  if (!is_commit(commit)) refuse_answer(url);
  return commit;
}

HubListing parse_listing(std::string_view answer, const std::string& url) {
  const Json entries = parse_answer(answer, url);
  if (!entries.is_array()) refuse_answer(url);
  HubListing listing;
  for (const Json& entry : entries) {
    if (text_of(entry, "type") != "file") continue;
    const auto large = entry.find("lfs");
    listing[text_of(entry, "path")] = {size_of(entry, url), text_of(entry, "oid"),
                                       large == entry.end() ? "" : text_of(*large, "oid"),
                                       text_of(entry, "xetHash")};
  }
  return listing;
}

std::optional<HubListing> read_listing(const Path& file) {
  try {
    const Json root = read_json_object(file);
    if (root.at("format_version") != kListingVersion) return std::nullopt;
    HubListing listing;
    for (const auto& [name, entry] : root.at("files").get_ref<const Json::object_t&>()) {
      const HubFile& added =
          listing[name] = {size_of(entry, file), text_of(entry, "blob_id"),
                           text_of(entry, "lfs_sha256"), text_of(entry, "xet_hash")};
      if (!added.has_valid_hash()) return std::nullopt;
    }
    return listing;
  } catch (const Error&) {
    return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

void write_listing(const Path& file, const HubListing& listing) {
  Json root = {{"format_version", kListingVersion}, {"files", Json::object()}};
  Json::object_t::Container& files = root["files"].get_ref<Json::object_t&>();
  files.reserve(listing.size());
  for (const auto& [name, item] : listing) {
    // A hash withheld from this user must not be remembered for one who may see it.
    if (!item.has_valid_hash()) return;
    Json entry = {{"size", item.size}, {"blob_id", item.git_hash}};
    if (!item.sha256.empty()) {
      entry["lfs_sha256"] = item.sha256;
      entry["lfs_size"] = item.size;
    }
    if (!item.xet_hash.empty()) entry["xet_hash"] = item.xet_hash;
    files.emplace_back(name, std::move(entry));
  }
  make_folder(file.parent_path());
  write_file_atomically(file, dump_json(root, 1));
}

}  // namespace graft
