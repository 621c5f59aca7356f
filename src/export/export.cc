#include "export/export.h"

#include <algorithm>
#include <array>
#include <limits>

#include "adapters/base_record.h"
#include "adapters/gguf_adapter.h"
#include "adapters/peft_config.h"
#include "base/json.h"
#include "base/units.h"
#include "export/destination.h"
#include "export/exported_text.h"
#include "export/keeping_type.h"
#include "export/merge.h"
#include "export/modelfile.h"
#include "export/type_mix.h"
#include "export/unbiased_rounding.h"
#include "families/gguf/family.h"
#include "formats/sampling_defaults.h"
#include "formats/write_gguf.h"
#include "formats/write_safetensors.h"
#include "platform/error.h"
#include "tokenizer/gguf/vocabulary.h"
#include "weights/write_model.h"

namespace graft {
namespace {

constexpr std::uint64_t kDefaultShardBytes = 5'000'000'000;

struct Interrupted {};

/// The one type that the option asks for, if it is no mix.
std::optional<DType> plain_type(std::optional<ExportType> type) {
  if (type == ExportType::F32) return DType::F32;
  if (type == ExportType::F16) return DType::F16;
  if (type == ExportType::BF16) return DType::BF16;
  return type == ExportType::Q8_0 ? std::optional(DType::Q8_0) : std::nullopt;
}

std::optional<std::int64_t> integer(const GgufMetadata& metadata, std::string_view key) {
  const auto found = metadata.find(key);
  if (found == metadata.end() || found->second.integers.size() != 1) return std::nullopt;
  return found->second.integers[0];
}

/// llama.cpp stops at the tokens of these keys, and at a few that it knows by their text.
void add_end_token(TokenId token, GgufMetadata& metadata, Reporter& reporter) {
  constexpr std::array kKeys = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                "tokenizer.ggml.eom_token_id"};
  if (std::ranges::any_of(kKeys, [&](auto key) { return integer(metadata, key) == token; })) return;
  for (const char* key : kKeys) {
    if (metadata.try_emplace(key, GgufValue::u32(token)).second) return;
  }
  reporter.warning(fmt::format(
      "GGUF has no room for a fourth end token, so llama.cpp may not stop at token {}", token));
}

SavedUsage without_base(SavedUsage saved) {
  saved.record.base.reset();
  return saved;
}

void set_record(const UsageRecord& record, GgufMetadata& metadata) {
  metadata.erase(kUsageKey);
  if (!record.is_empty()) metadata[kUsageKey] = GgufValue::text(record.text());
}

class Exporter {
 public:
  explicit Exporter(const ExportJob& job)
      : job_(job),
        model_(job.model),
        options_(job.options),
        inputs_{model_.path(), job.adapter_path, options_.chat.template_file},
        usage_(job.usage) {}

  ExportResult to_gguf() {
    check_output_file(options_.output, inputs_, options_.overwrite);
    const MergedModel merged(model_, job_.adapter);
    const ViewSettings settings{plain_type(options_.type),
                                options_.recompute.value_or(Recompute::AsConverted),
                                model_.spec().tied_head && !merged.tied};
    GgufMetadata metadata = view_metadata(model_, settings, job_.reporter);
    Json sampling = saved_sampling(model_.path());
    sampling.update(saved_sampling(job_.adapter_path));
    set_gguf_sampling(sampling, metadata);
    std::vector<ViewTensor> before = view_tensors(model_, settings);
    if (is_type_mix(options_.type)) apply_type_mix(*options_.type, model_, before, metadata);
    const std::vector<ViewTensor> after = view_tensors(model_, merged.merged, settings);
    std::optional<DType> wider;
    if (!options_.type) {
      std::vector<TunedTensor> tuned;
      for (std::size_t i = 0; i < before.size(); ++i) {
        if (merged.changes(before[i])) tuned.push_back(tuned_tensor(before[i], after[i]));
      }
      wider = announce(keeping_type(tuned, job_.threads), "the changed tensors");
    }
    const std::vector<OutputTensor> tensors = combine(merged, before, after, wider);
    if (wider) name_main_type(*wider, tensors, metadata);

    Path modelfile;
    std::string modelfile_text;
    if (const std::optional<ExportedText> text = load_text()) {
      const SavedUsage saved = without_base(text->saved(TemplateReader::LlamaCpp));
      if (saved.tokenizer != model_.path()) replace_vocabulary(saved.tokenizer, metadata);
      if (text->changes_templates()) set_gguf_templates(saved.templates, metadata);
      set_record(saved.record, metadata);
      if ((job_.adapter != nullptr || text->changes_templates()) && text->end_of_turn()) {
        add_end_token(*text->end_of_turn(), metadata, job_.reporter);
      }
      // A window that the file lacks makes it shorter than the model's.
      const Index context =
          integer(metadata, gguf_architecture(model_) + ".context_length").value();
      const ModelfileSettings wanted{options_.output, context,
                                     integer(metadata, "tokenizer.ggml.bos_token_id"),
                                     integer(metadata, "tokenizer.ggml.add_bos_token"), sampling};
      modelfile_text = make_modelfile(*text, wanted, job_.reporter);
      modelfile = modelfile_path(options_.output);
      check_output_file(modelfile, inputs_, options_.overwrite || holds(modelfile, modelfile_text));
    }
    write_gguf_file(metadata, tensors, modelfile, modelfile_text);
    return {total_bytes(tensors), modelfile, meter_.result()};
  }

  ExportResult to_folder() {
    check_output_folder(options_.output, inputs_, options_.overwrite, Holding::Model);
    const MergedModel merged(model_, job_.adapter);
    const std::optional<DType> type =
        options_.type ? plain_type(options_.type)
                      : announce(keeping_type(model_, merged, job_.threads), "the model");
    const std::vector<OutputTensor> tensors =
        combine(merged, model_tensors(model_, merged.base, merged.tied, type),
                model_tensors(model_, merged.merged, merged.tied, type));
    const std::optional<ExportedText> text = load_text();

    ask();
    StagedFolder folder(options_.output);
    if (text) without_base(text->saved(TemplateReader::Transformers)).write(folder.path());
    write_model_configs(model_, merged.tied, type.value_or(model_.float_type()),
                        text ? text->stop_tokens() : std::span<const TokenId>(), job_.adapter_path,
                        folder.path());
    check_free_space(folder.path(), total_bytes(tensors));
    const std::uint64_t shard_bytes = std::min<std::uint64_t>(
        options_.shard_bytes.value_or(kDefaultShardBytes), std::numeric_limits<Index>::max());
    TensorWriter writer(job_.threads, progress(total_bytes(tensors)));
    write_model_weights(folder.path(), tensors, static_cast<Index>(shard_bytes), writer,
                        model_integers(model_));
    ask();
    folder.commit(is_model_file);
    return {total_bytes(tensors), {}, meter_.result()};
  }

  ExportResult to_gguf_adapter() {
    check_output_file(options_.output, inputs_, options_.overwrite);
    auto [metadata, tensors, storage] = gguf_adapter_contents(
        *job_.adapter, model_, plain_type(options_.type).value_or(DType::F32));
    const std::optional<ExportedText> text =
        has_tokenizer(usage_.tokenizer) ? load_text() : std::nullopt;
    SavedUsage saved = text ? text->saved(TemplateReader::LlamaCpp) : SavedUsage{usage_.record};
    saved.record.base = base_record();
    set_record(saved.record, metadata);
    set_gguf_sampling(saved_sampling(job_.adapter_path), metadata);
    if (text && (usage_.has_adapter_templates || text->changes_templates())) {
      set_gguf_templates(saved.templates, metadata);
    }
    // llama.cpp reads no template from an adapter's file.
    // An earlier export's template must not stay beside this one.
    const Path file = options_.output.string() + ".jinja";
    const bool replaces = options_.overwrite && is_file(file);
    if (!text || !(text->changes_templates() || replaces) || !saved.templates.contains("default")) {
      write_gguf_file(metadata, tensors, {}, {});
      return {total_bytes(tensors)};
    }
    const std::string& source = saved.templates.at("default");
    check_output_file(file, inputs_, options_.overwrite || holds(file, source));
    write_gguf_file(metadata, tensors, file, source);
    if (!text->changes_templates()) return {total_bytes(tensors)};
    job_.reporter.notice(fmt::format(
        "the adapter has a prompt of its own; give llama.cpp the base model with --lora {} "
        "--chat-template-file {}",
        options_.output.string(), file.string()));
    return {total_bytes(tensors)};
  }

  ExportResult to_peft() {
    check_output_folder(options_.output, inputs_, options_.overwrite, Holding::Adapter);
    const std::optional<ExportedText> text = load_text();
    ask();
    StagedFolder folder(options_.output);
    SavedUsage saved = text ? text->saved(TemplateReader::Transformers) : SavedUsage{usage_.record};
    saved.record.base = base_record();
    saved.keep_sampling_of(job_.adapter_path);
    saved.write(folder.path());
    write_adapter(*job_.adapter, model_, job_.model_name, folder.path());
    const auto bytes = static_cast<Index>(file_size(folder.path() / kAdapterWeightsFile));
    folder.commit(is_model_file);
    return {bytes};
  }

 private:
  static bool holds(const Path& file, const std::string& text) {
    std::error_code error;
    return file_size(file, error) == text.size() && read_file(file, text.size()) == text;
  }

  /// An exported adapter is for the model that it was exported with.
  BaseRecord base_record() const {
    BaseRecord base = record_base(job_.stored_model, job_.model_name);
    if (const std::optional<BaseRecord>& trained_on = usage_.record.base) {
      base.quantize = trained_on->quantize;
      base.recompute = trained_on->recompute;
    }
    return base;
  }

  void replace_vocabulary(const Path& tokenizer, GgufMetadata& metadata) const {
    std::erase_if(metadata,
                  [](const auto& entry) { return entry.first.starts_with("tokenizer.ggml."); });
    add_gguf_vocabulary(tokenizer, find_gguf_family(model_.architecture()).vocabulary,
                        model_.spec().vocabulary, metadata, job_.reporter);
  }

  void ask() const {
    job_.stored_model.check_unchanged();
    if (options_.go_on && !options_.go_on()) throw Interrupted();
  }

  std::function<void(Index)> progress(Index total) const {
    return [this, total](Index done) {
      job_.reporter.progress("Exporting", static_cast<double>(done), static_cast<double>(total),
                             fmt::format("{} of {}", format_bytes(done), format_bytes(total)));
      ask();
    };
  }

  std::optional<ExportedText> load_text() const {
    if (has_tokenizer(usage_.tokenizer)) return ExportedText(usage_, job_.reporter);
    const ChatOptions& chat = options_.chat;
    if (!chat.template_file.empty() || chat.system || !chat.template_kwargs.empty()) {
      fail_input("{} has no tokenizer, so the flags for conversations have no effect",
                 model_.path().string());
    }
    job_.reporter.warning(fmt::format(
        "{} has no tokenizer, so the export has none, nor a template{}", model_.path().string(),
        options_.format == ExportFormat::Gguf ? " or a Modelfile" : ""));
    return std::nullopt;
  }

  std::optional<DType> announce(const TypeChoice& choice, std::string_view what) const {
    if (choice.wider) job_.reporter.notice(choice.verdict(what));
    return choice.wider;
  }

  /// `before` gives the type, and `after` the values.
  TunedTensor tuned_tensor(const ViewTensor& before, const ViewTensor& after) const {
    const OutputTensor base = before.output();
    OutputTensor tensor{base.name, after.values, base.file_type};
    // The converter keeps MXFP4 whatever type is asked for, but only since it changes nothing.
    if (base.file_type == DType::MXFP4) {
      tensor.file_type = plain_type(options_.type).value_or(DType::MXFP4);
    }
    round_without_bias(tensor, base);
    return {tensor, base.values};
  }

  /// What the adapter leaves alone is as `before`. The rest is `widened`, if a type is given.
  std::vector<OutputTensor> combine(const MergedModel& merged, std::span<const ViewTensor> before,
                                    std::span<const ViewTensor> after,
                                    std::optional<DType> wider = {}) {
    std::vector<OutputTensor> tensors;
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (!merged.changes(before[i])) {
        tensors.push_back(before[i].output());
        continue;
      }
      const TunedTensor tuned = tuned_tensor(before[i], after[i]);
      tensors.push_back(wider ? widened(tuned.output, *wider) : tuned.output);
      meter_.watch(tensors.back(), tuned.before);
    }
    return tensors;
  }

  /// `companion` is a Modelfile or a template to go beside it, or empty.
  void write_gguf_file(const GgufMetadata& metadata, std::span<const OutputTensor> tensors,
                       const Path& companion, std::string_view companion_text) const {
    ask();
    const Path folder = folder_of(options_.output);
    const MadeFolders made(folder);
    check_free_space(folder, gguf_file_bytes(metadata, tensors));
    // An earlier file and its companion must change in one step.
    std::optional<StagedFolder> pair;
    if (!companion.empty() && options_.overwrite) pair.emplace(folder);
    const Path place = pair ? pair->path() : folder;
    std::optional<AtomicFile> beside;
    if (!companion.empty()) {
      beside.emplace(place / companion.filename(), AtomicFile::Draft::Unnamed)
          .write(companion_text);
    }
    AtomicFile file(place / options_.output.filename(), AtomicFile::Draft::Unnamed);
    TensorWriter writer(job_.threads, progress(total_bytes(tensors)));
    write_gguf(metadata, tensors, writer, file);
    job_.stored_model.check_unchanged();
    if (beside) beside->commit();
    file.commit();
    if (pair) pair->commit();
  }

  const ExportJob& job_;
  const ModelWeights& model_;
  const ExportOptions& options_;
  const std::vector<Path> inputs_;
  const Usage& usage_;
  RoundingMeter meter_;
};

}  // namespace

std::optional<ExportResult> run_export_job(const ExportJob& job) {
  Exporter exporter(job);
  try {
    if (job.options.format == ExportFormat::Gguf) return exporter.to_gguf();
    if (job.options.format == ExportFormat::HuggingFace) return exporter.to_folder();
    if (job.options.format == ExportFormat::Peft) return exporter.to_peft();
    return exporter.to_gguf_adapter();
  } catch (const Interrupted&) {
    return std::nullopt;
  }
}

}  // namespace graft
