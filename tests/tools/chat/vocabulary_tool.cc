// Lets the reference tests see the GGUF metadata of a folder's tokenizer.
//
//   vocabulary_tool FOLDER SIZE   with a VocabularyRecipe on standard input, as a JSON object
//
// It prints {"metadata": {KEY: [TYPE, VALUE]}, "warnings": [...]}.

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "base/json.h"
#include "tokenizer/gguf/vocabulary.h"

namespace graft {
namespace {

struct Warnings : Reporter {
  void warning(std::string_view message) override { all.emplace_back(message); }
  std::vector<std::string> all;
};

template <class Enum>
Enum read_enum(const Json& name, const std::vector<std::string>& names) {
  return static_cast<Enum>(std::ranges::find(names, name.get<std::string>()) - names.begin());
}

template <class T>
std::optional<T> read_optional(const Json& object, const char* key) {
  return object.contains(key) ? std::optional(object.at(key).get<T>()) : std::nullopt;
}

VocabularyRecipe read_recipe(const Json& json) {
  VocabularyRecipe recipe;
  recipe.sources.clear();
  for (const Json& name : json.at("sources")) {
    recipe.sources.push_back(read_enum<VocabularyRecipe::Source>(
        name, {"Pieces", "PiecesAndJsonTokens", "JsonAsPieces", "JsonAsPiecesWithMerges", "Merges",
               "MergesIfByteLevelClass"}));
  }
  recipe.space_prefix = read_enum<VocabularyRecipe::SpacePrefix>(
      json.value("space_prefix", "Unstated"), {"Unstated", "FromConfig", "Off"});
  for (const Json& change : json.value("overrides", Json::array())) {
    recipe.overrides.push_back({read_optional<std::int64_t>(change, "if_size"),
                                read_optional<TokenId>(change, "end_of_turn"),
                                read_optional<bool>(change, "adds_begin")});
  }
  for (const auto& [role, text] : json.value("default_tokens", TemplateSet())) {
    recipe.default_tokens.push_back({role, text});
  }
  recipe.visible_tokens = json.value("visible_tokens", recipe.visible_tokens);
  recipe.preferred_pre_tokenizers = json.value("preferred", recipe.preferred_pre_tokenizers);
  return recipe;
}

Json show(const GgufValue& value) {
  Json values = value.integers;
  if (!value.reals.empty()) values = value.reals;
  if (!value.texts.empty()) values = value.texts;
  return Json::array({value.type, value.is_array ? values : values.at(0)});
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  using namespace graft;
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    std::string line;
    std::getline(std::cin, line);
    GgufMetadata metadata;
    Warnings warnings;
    add_gguf_vocabulary(arguments.at(0), read_recipe(parse_json(line, "input")),
                        std::stoll(arguments.at(1)), metadata, warnings);
    Json shown = Json::object();
    for (const auto& [key, value] : metadata) shown[key] = show(value);
    std::cout << Json{{"metadata", shown}, {"warnings", warnings.all}};
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
