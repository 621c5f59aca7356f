#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace graft {

/// `Auto` is an NVIDIA GPU if there is one that Graft can use and that has room for the weights.
enum class Device { Auto, Cpu, Cuda };

/// The type of the matmuls' inputs. `Auto` is bf16 where the hardware multiplies it. `Int8`
/// is `Auto` with W8A8 matmuls: in training with all frozen weights, and in inference, where
/// `Auto` has them too, with quantised ones. `FP8` is for training on a Hopper GPU: bf16, with FP8
/// matmuls in the frozen linear layers of the blocks.
enum class Precision { Auto, F32, BF16, Int8, FP8 };

/// The type that the frozen weights of the blocks' linear layers are put in while they load.
enum class Quantize { None, Q8_0, Q4_K, NF4 };

/// How a value that GGUF's converter computes, such as a norm's 1 + w, is presented. The two differ
/// only on f16 weights.
enum class Recompute {
  /// As the converter computes it: rounded to f16 for an f16 tensor, and in f32 otherwise.
  AsConverted,
  /// In f32 from the stored value, as the model's own forward pass computes it.
  AsForward,
};

/// Where and how a model runs.
struct RuntimeOptions {
  Device device = Device::Auto;
  Precision precision = Precision::Auto;
  /// 0 for the cores that this process may use.
  int threads = 0;
  Quantize quantize = Quantize::None;
  Recompute recompute = Recompute::AsForward;
};

/// The libfabric provider that moves adapters. `Auto` is the first of efa, verbs and tcp that both
/// sides have. `Shm` checks no memory keys, and so is only for one user's processes on one machine.
enum class Fabric { Auto, Efa, Verbs, Tcp, Shm };

/// How a training run hands its adapter to running servers.
struct PublishOptions {
  /// Such as "http://127.0.0.1:8000". Without one, nothing is published.
  std::vector<std::string> urls;
  /// The adapter's name in requests. By default, that of the output folder.
  std::string name;
  /// Steps between versions, 10 by default. The last step is always published.
  std::optional<std::int64_t> every;
  /// The seconds to wait for the last version to be confirmed, 30 by default.
  std::optional<double> timeout;
  Fabric fabric = Fabric::Auto;
  /// The servers' admin key.
  std::string key;
};

/// How conversations become text.
struct ChatOptions {
  /// A Jinja file. It wins over an adapter's saved template, which wins over the model's.
  std::filesystem::path template_file;
  /// Template variables as a JSON object, such as {"enable_thinking": false}.
  std::string template_kwargs;
  /// Added to conversations that have no system message.
  std::optional<std::string> system;
  /// The parts of a conversation that the template may leave out: "system", "tools", "text",
  /// "reasoning", "calls" or "results". To lose any other is an error.
  std::vector<std::string> allow_dropped;
  /// The way that a result was prompted in training applies wherever the fields above are not set.
  bool saved_prompt = true;
};

/// What one row of plain text is. `Auto` is a file for Markdown and in a folder, and else a line.
enum class SplitBy { Auto, Line, Paragraph, File };

/// Data, and how to read it.
struct DataOptions {
  /// A file, a folder, a glob, "hf:ORG/NAME[:CONFIG]" on the hub, or "-" for standard input.
  std::string path;
  /// The two fields of a row to use as prompt and completion, instead of detecting them. Either
  /// may stand alone where only one field could be the other.
  std::string prompt_column;
  std::string completion_column;
  /// Prompts and completions get no chat template.
  bool raw = false;
  bool skip_bad_rows = false;
  /// The longest sequence. By default 8192, or the model's limit if that is less.
  std::optional<std::int64_t> max_length;
  /// Like `path`, and read after it.
  std::vector<std::string> more_paths;
  /// Which part of a folder or a hub dataset is read. On the hub, "train" by default.
  std::string split;
  /// Builds the prompt from a row's fields, as in "{context}\n\n{question}".
  std::string prompt_template;
  /// Fields, of a row or a message, that mean nothing.
  std::vector<std::string> ignore_fields;
  SplitBy split_by = SplitBy::Auto;
  /// Any name that iconv knows. By default what a byte-order mark says, or else UTF-8.
  std::string encoding;
  /// Data in memory, as a file would hold it. `path` then only names it in messages.
  std::shared_ptr<const std::string> contents;
};

}  // namespace graft
