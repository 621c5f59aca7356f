#include "fabric/manifest.h"

#include "fabric/message.h"
#include "formats/safetensors.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::fabric {
namespace {

std::string_view kind_name(std::optional<LoraAbKind> kind) {
  if (!kind) return "whole";
  return kind == LoraAbKind::A ? "A" : "B";
}

std::optional<LoraAbKind> read_kind(const Message& tensor) {
  for (const std::optional<LoraAbKind> kind :
       {std::optional(LoraAbKind::A), std::optional(LoraAbKind::B), std::optional<LoraAbKind>()}) {
    if (tensor.text("kind") == kind_name(kind)) return kind;
  }
  tensor.refuse("kind", "is not A, B or whole");
}

DType read_type(const Message& tensor) {
  for (const DType type : {DType::F32, DType::F16, DType::BF16}) {
    if (tensor.text("type") == dtype_name(type)) return type;
  }
  tensor.refuse("type", "is not F32, F16 or BF16");
}

Shape read_shape(const Message& tensor) {
  Shape shape;
  Index values = 1;
  for (const Json& size : tensor.list("shape", kMaxTensorRank)) {
    if (!size.is_number_integer() || size.get<Index>() < 1 ||
        size.get<Index>() > kMaxImageBytes / values) {
      tensor.refuse("shape", "has a size below 1, or is beyond the limit");
    }
    values *= shape.emplace_back(size.get<Index>());
  }
  return shape;
}

ManifestTensor read_tensor(const Json& json) {
  const Message tensor(json, "a tensor of the manifest");
  return {tensor.text("name"),
          tensor.text("module"),
          read_kind(tensor),
          read_type(tensor),
          read_shape(tensor),
          tensor.count("offset", kMaxImageBytes),
          tensor.fixed_hex<Checksum>("checksum")};
}

}  // namespace

Manifest Manifest::parse_unverified(const Json& json) {
  const Message fields(json, "the manifest");
  Manifest manifest{.texts = {fields.text("config"), fields.texts_by_name("templates"),
                              fields.text("usage"), fields.text("tokens")},
                    .bytes = fields.count("bytes", kMaxImageBytes)};
  const Json& tensors = fields.list("tensors", kMaxTensors);
  manifest.tensors.reserve(tensors.size());
  Index end = 0;
  for (const Json& entry : tensors) {
    const ManifestTensor& tensor = manifest.tensors.emplace_back(read_tensor(entry));
    if (tensor.offset != end) {
      throw TransferError(fmt::format(
          "the manifest's sizes do not add up: '{:.200}' is at byte {}, but those before it end at "
          "{}",
          tensor.name, tensor.offset, end));
    }
    end += round_up(tensor.bytes(), kTensorAlignment);
  }
  if (end != manifest.bytes || end == 0) {
    throw TransferError(
        fmt::format("the manifest's sizes do not add up: its tensors take {} of its {} bytes", end,
                    manifest.bytes));
  }
  return manifest;
}

Manifest Manifest::parse(const Json& json) {
  Manifest manifest = parse_unverified(json);
  if (Message(json, "the manifest").fixed_hex<Digest>("hash") != manifest.content_hash()) {
    throw TransferError("the manifest does not match its content hash");
  }
  return manifest;
}

Json Manifest::to_json() const {
  Json list = Json::array();
  for (const ManifestTensor& tensor : tensors) {
    Json& entry = list.emplace_back(Json::object());
    entry["name"] = tensor.name;
    entry["module"] = tensor.module;
    entry["kind"] = kind_name(tensor.kind);
    entry["type"] = dtype_name(tensor.type);
    entry["shape"] = tensor.shape;
    entry["offset"] = tensor.offset;
    entry["checksum"] = to_hex(tensor.checksum);
  }
  Json json = {{"hash", to_hex(content_hash())}, {"bytes", bytes},       {"config", texts.config},
               {"templates", texts.templates},   {"usage", texts.usage}, {"tokens", texts.tokens}};
  json["tensors"] = std::move(list);
  return json;
}

Digest Manifest::content_hash() const {
  Sha256 hasher;
  hasher.add_text(texts.config);
  hasher.add_text(texts.usage);
  hasher.add_text(texts.tokens);
  hasher.add_value<std::uint64_t>(texts.templates.size());
  for (const auto& [name, source] : texts.templates) {
    hasher.add_text(name);
    hasher.add_text(source);
  }
  for (const ManifestTensor& tensor : tensors) {
    hasher.add_text(tensor.name);
    hasher.add_text(tensor.module);
    hasher.add_text(kind_name(tensor.kind));
    hasher.add_text(dtype_name(tensor.type));
    hasher.add_value<std::uint64_t>(tensor.shape.size());
    hasher.add(std::as_bytes(std::span(tensor.shape)));
    hasher.add_value(tensor.checksum);
  }
  return hasher.finish();
}

}  // namespace graft::fabric
