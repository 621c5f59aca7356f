#include "tokenizer/tokenizer_files.h"

#include <system_error>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxTemplateFileBytes = std::size_t{16} << 20;

}  // namespace

std::vector<TokenId> configured_token_ids(const Path& folder, const std::string& key,
                                          std::int64_t vocabulary) {
  std::vector<TokenId> ids;
  for (const char* file : {"config.json", "generation_config.json"}) {
    const Json config = read_if_present(folder / file);
    const Json* value = member(config, key);
    if (const Json* inner = member(config, "text_config"); inner != nullptr && value == nullptr) {
      value = member(*inner, key);
    }
    if (value == nullptr) continue;
    // A number iterates as a list of one.
    for (const Json& id : *value) {
      if (!id.is_number_integer()) {
        fail_input("{}: {} must be a token id or a list of them", (folder / file).string(), key);
      }
      if (id.is_number_unsigned() && std::cmp_less(id.get<std::uint64_t>(), vocabulary))
        ids.push_back(id.get<TokenId>());
    }
  }
  return ids;
}

std::string read_given_template(const Path& path) {
  constexpr std::size_t kMaxBytes = std::size_t{1} << 20;
  std::string source = read_file(path, kMaxBytes);
  if (source.starts_with("\xEF\xBB\xBF")) source.erase(0, 3);
  return source;
}

void require_tokenizer(const Path& folder) {
  if (is_present(folder / kTokenizerFile) || is_present(folder / kPiecesFile)) return;
  fail_input(
      "{} has no tokenizer.json or tokenizer.model; transformers writes one with "
      "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)",
      folder.string());
}

Json read_if_present(const Path& path) {
  return is_present(path) ? read_json_object(path) : Json::object();
}

const Json* member(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

void reading(const Path& path, FunctionRef<void(const Json&)> read) {
  try {
    read(read_if_present(path));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail_input("{} is malformed: {}", path.string(), cause.substr(cause.find("] ") + 2));
  }
}

std::string read_template_file(const Path& path) {
  std::string text = read_file(path, kMaxTemplateFileBytes);
  if (!utf8::is_valid(text)) fail_input("{} is not UTF-8; convert it to UTF-8", path.string());
  return text;
}

std::vector<Path> additional_template_files(const Path& folder) {
  std::vector<Path> files;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder / kTemplateFolder, missing)) {
    if (entry.path().extension() == ".jinja") files.push_back(entry.path());
  }
  return files;
}

TokenizerClass tokenizer_class(const Path& folder) {
  std::string model_type;
  std::string declared;
  const auto take = [](const Json& config, const char* key, std::string& text) {
    if (const Json* value = member(config, key)) text = value->get<std::string>();
  };
  reading(folder / "config.json", [&](const Json& config) {
    take(config, "model_type", model_type);
    take(config, "tokenizer_class", declared);
  });
  reading(folder / kConfigFile,
          [&](const Json& config) { take(config, "tokenizer_class", declared); });
  return tokenizer_class(model_type, declared);
}

}  // namespace graft
