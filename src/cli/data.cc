#include <algorithm>

#include "adapters/gguf_adapter.h"
#include "api/base_model.h"
#include "api/text_front_end.h"
#include "cli/command.h"
#include "cli/json_text.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "platform/process.h"
#include "weights/model_weights.h"

namespace graft::cli {
namespace {

constexpr std::uint64_t kRowsShown = 3;

/// What goes around trained tokens.
struct Highlight {
  std::string_view on;
  std::string_view off;
};

Highlight choose_highlight(const Console& console) {
  const bool has_color = console.output_is_terminal() && environment("NO_COLOR").empty();
  if (has_color) return {"\x1b[4;32m", "\x1b[0m"};
  return {"⟦", "⟧"};
}

/// The sequence's text or, without a tokenizer, its ids.
std::string highlighted(const LabelledSequence& sequence, const Tokenizer* tokenizer,
                        const Highlight& highlight) {
  std::optional<StreamDecoder> decoder;
  if (tokenizer != nullptr) decoder.emplace(*tokenizer, /*skip_special=*/false);
  const std::size_t size = sequence.tokens.size();
  const auto trained = [&](std::size_t i) { return i < size && sequence.labels[i] != kNoLabel; };
  std::string text;
  for (std::size_t i = 0; i < size; ++i) {
    if (!decoder && i > 0) text += ' ';
    if (trained(i) && (i == 0 || !trained(i - 1))) text += highlight.on;
    const TokenId token = sequence.tokens[i];
    text += decoder ? harmless(decoder->push(token)) : std::to_string(token);
    // Byte tokens are held back, and would otherwise show on the wrong side of a mark.
    const bool boundary = i + 1 == size || trained(i) != trained(i + 1);
    if (decoder && boundary) text += harmless(decoder->finish());
    if (trained(i) && !trained(i + 1)) text += highlight.off;
  }
  return text;
}

void print_rows(const Dataset& dataset, std::int64_t rows, const Tokenizer* tokenizer,
                Console& console) {
  const Highlight highlight = choose_highlight(console);
  if (rows > 0) {
    console.print(
        fmt::format("Trained tokens look {}like this{}.\n\n", highlight.on, highlight.off));
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    const RowSize size = dataset.size(row);
    console.print(
        fmt::format("Row {}: {} tokens, {} trained\n", row + 1, size.tokens, size.targets));
    for (const LabelledSequence& sequence : dataset.read(row)) {
      console.print(highlighted(sequence, tokenizer, highlight) + "\n\n");
    }
  }
}

void print_statistics(const Dataset& dataset, Console& console) {
  const auto line = [&](std::string_view title, std::int64_t RowSize::*field) {
    std::vector<std::int64_t> counts;
    std::int64_t total = 0;
    for (std::int64_t row = 0; row < dataset.rows(); ++row) {
      total += counts.emplace_back(dataset.size(row).*field);
    }
    std::ranges::sort(counts);
    const auto percentile = [&](int percent) {
      return counts[ceil_div(dataset.rows() * percent, 100) - 1];
    };
    return fmt::format("{:14}{:12}{:8}{:8}{:8}{:8}\n", title, total, counts.front(), percentile(50),
                       percentile(95), counts.back());
  };
  console.print(fmt::format("{:14}{:>12}{:>8}{:>8}{:>8}{:>8}\n{}{}",
                            fmt::format("Rows: {}", dataset.rows()), "total", "least", "median",
                            "95%", "most", line("Tokens", &RowSize::tokens),
                            line("Trained", &RowSize::targets)));
}

void print_json(const Dataset& dataset, std::int64_t rows, Console& console) {
  for (std::int64_t row = 0; row < rows; ++row) {
    for (const LabelledSequence& sequence : dataset.read(row)) {
      console.print(json_line({{"input_ids", sequence.tokens}, {"labels", sequence.labels}}));
    }
  }
}

}  // namespace

void run_data(Flags& flags, Console& console) {
  config::DataCommand given;
  flags.parse(given);
  const Path& adapter = given.adapter;
  if (!adapter.empty() && !is_adapter_folder(adapter) && !is_gguf_adapter(adapter)) {
    fail_input("--adapter: {} is not a folder with an adapter_config.json, nor a GGUF adapter",
               adapter.string());
  }

  const ModelPlace place = locate_result(given.model, ModelFiles::WithoutWeights, console);
  TextFrontEnd text(
      Usage::load(place.path, place.adapter_or(adapter, "--adapter"), given.engine.chat),
      read_model_spec(place.path), console);
  const int threads = given.engine.runtime.threads;
  const Dataset dataset = text.load(given.data, threads > 0 ? threads : usable_cores());
  const auto all = static_cast<std::uint64_t>(dataset.rows());
  const auto rows =
      static_cast<std::int64_t>(std::min(all, given.rows.value_or(given.json ? all : kRowsShown)));
  if (given.json) return print_json(dataset, rows, console);
  print_rows(dataset, rows, text.has_tokenizer() ? &text.chat().assets().tokenizer : nullptr,
             console);
  print_statistics(dataset, console);
}

}  // namespace graft::cli
