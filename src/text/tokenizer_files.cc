#include "text/tokenizer_files.h"

#include <system_error>

#include "base/error.h"
#include "base/json.h"
#include "text/utf8.h"

namespace graft {
namespace {

constexpr std::size_t kMaxTemplateFileBytes = std::size_t{16} << 20;

}  // namespace

bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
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
