#include "tokenizer/text_assets.h"

#include <filesystem>

#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using testing::refuses;
using testing::TempFolder;

struct ModelFolder : TempFolder {
  ModelFolder() {
    write("tokenizer.json", R"({"model": {"vocab": {"a": 0}, "merges": []}, "added_tokens": [
        {"content": "<s>", "special": true}, {"content": "</s>", "special": true},
        {"content": "<eot>", "special": true}]})");
  }
};

TEST(TextAssets, GathersEveryEndToken) {
  const ModelFolder model;
  model.write("tokenizer_config.json", R"({"bos_token": null, "eos_token": "<eot>"})");
  model.write("config.json", R"({"bos_token_id": 1, "text_config": {"eos_token_id": 1}})");
  model.write("generation_config.json", R"({"eos_token_id": [2, 3, 50256]})");
  const TextAssets assets = load_text_assets(model.path());
  EXPECT_EQ(assets.eos, 3);
  EXPECT_THAT(assets.end_tokens, ElementsAre(3, 1, 2));
  EXPECT_THAT(assets.named_tokens, ElementsAre(Pair("eos_token", "<eot>")));
}

TEST(TextAssets, NamesTokensFromTheModelConfigAndSavesThem) {
  const ModelFolder model;
  model.write("config.json", R"({"bos_token_id": 1, "eos_token_id": 2})");
  const TempFolder adapter;
  save_text_assets(model.path(), {}, adapter.path());
  for (const Path& folder : {model.path(), adapter.path()}) {
    const TextAssets assets = load_text_assets(folder);
    EXPECT_EQ(assets.eos, 2);
    EXPECT_THAT(assets.named_tokens,
                ElementsAre(Pair("bos_token", "<s>"), Pair("eos_token", "</s>")));
  }
}

TEST(TextAssets, FindsTemplatesInEachPlaceInOrder) {
  const TempFolder folder;
  EXPECT_THAT(load_templates(folder.path()), IsEmpty());
  folder.write("chat_template.json", R"({"chat_template": "A"})");
  EXPECT_THAT(load_templates(folder.path()), ElementsAre(Pair("default", "A")));
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "B"}]})");
  EXPECT_THAT(load_templates(folder.path()), ElementsAre(Pair("rag", "B")));
  folder.write("chat_template.jinja", "C");
  EXPECT_THAT(load_templates(folder.path()), ElementsAre(Pair("default", "C")));
}

TEST(TextAssets, ASaveReplacesTheOneBefore) {
  const ModelFolder model;
  model.write("tokenizer_config.json", R"({"chat_template": "the model's"})");
  const TempFolder output;
  const TemplateSet two = {{"default", "A"}, {"tool_use", "B"}};
  save_text_assets(model.path(), two, output.path());
  EXPECT_EQ(load_templates(output.path()), two);
  save_text_assets(model.path(), {}, output.path());
  EXPECT_THAT(load_templates(output.path()), IsEmpty());
}

TEST(TextAssets, RefusesATemplateNameThatIsAPathBeforeWriting) {
  const ModelFolder model;
  const TempFolder output;
  const TemplateSet templates = {{"../x", "A"}};
  EXPECT_THAT([&] { save_text_assets(model.path(), templates, output.path()); }, refuses("'../x'"));
  EXPECT_TRUE(std::filesystem::is_empty(output.path()));
}

TEST(TextAssets, TellsBeforehandWhetherItCanSave) {
  testing::RecordingReporter reporter;
  const TempFolder folder;
  EXPECT_TRUE(can_save_text_assets(ModelFolder().path(), reporter));
  EXPECT_FALSE(can_save_text_assets(folder.path(), reporter));
  EXPECT_THAT(reporter.warnings, IsEmpty());
  folder.write("tokenizer.model", "broken");
  EXPECT_FALSE(can_save_text_assets(folder.path(), reporter));
  EXPECT_THAT(reporter.warnings, ElementsAre(::testing::HasSubstr("tokenizer.model: it is not")));
}

TEST(TextAssets, NamesTheFileThatIsMissingOrWrong) {
  const TempFolder empty;
  EXPECT_FALSE(has_tokenizer(empty.path()));
  EXPECT_THAT([&] { load_text_assets(empty.path()); }, refuses("has no tokenizer.json"));
  const auto load_with = [](const char* file, const char* text) {
    return [=] {
      const ModelFolder model;
      model.write(file, text);
      load_text_assets(model.path());
    };
  };
  EXPECT_THAT(load_with("tokenizer_config.json", R"({"chat_template": 1})"),
              refuses("tokenizer_config.json is malformed"));
  EXPECT_THAT(load_with("tokenizer_config.json", R"({"split_special_tokens": true})"),
              refuses("split_special_tokens is not supported"));
  EXPECT_THAT(load_with("generation_config.json", R"({"eos_token_id": "</s>"})"),
              refuses("generation_config.json: eos_token_id must be"));
  EXPECT_THAT(load_with("chat_template.jinja", "\xFF"), refuses("is not UTF-8"));
}

}  // namespace
}  // namespace graft
