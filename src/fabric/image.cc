#include "fabric/image.h"

#include <cstring>

#include "base/json.h"
#include "base/utf8.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "platform/process.h"

namespace graft::fabric {
namespace {

std::span<std::byte> bytes_of(const AdapterImage& image, const ManifestTensor& tensor) {
  return {image.memory.get() + tensor.offset, static_cast<std::size_t>(tensor.bytes())};
}

// JSON could not carry other bytes as they are.
void check_texts(const AdapterTexts& texts, const std::string& source) {
  const auto is_text = [](const auto& named) {
    return utf8::is_valid(named.first) && utf8::is_valid(named.second);
  };
  if (utf8::is_valid(texts.config) && std::ranges::all_of(texts.templates, is_text)) return;
  fail_input("{}: its config or its chat template is not UTF-8; save it as that", source);
}

void name_modules(const PeftFolder& peft, Manifest& manifest) {
  peft.refuse_unread();
  std::map<std::string_view, ManifestTensor*> by_name;
  for (ManifestTensor& tensor : manifest.tensors) by_name[tensor.name] = &tensor;
  for (const auto& [key, module] : peft.modules) {
    for (const NamedTensor* tensor : module.tensors()) by_name[tensor->name]->module = module.name;
    if (!module.a) continue;
    by_name[module.a->name]->kind = LoraAbKind::A;
    by_name[module.b->name]->kind = LoraAbKind::B;
  }
}

}  // namespace

AdapterImage AdapterImage::pack(AdapterTexts texts, std::span<const OutputTensor> tensors,
                                const std::string& source, FunctionRef<Buffer(Index)> allocate) {
  check_texts(texts, source);
  if (tensors.empty() || tensors.size() > kMaxTensors) {
    fail_input("{} has {} tensors, but must have from 1 to {}", source, tensors.size(),
               kMaxTensors);
  }
  AdapterImage image{{std::move(texts)}};
  Manifest& manifest = image.manifest;
  for (const OutputTensor& tensor : tensors) {
    if (tensor.bytes() == 0) fail_input("{}: tensor '{:.200}' is empty", source, tensor.name);
    manifest.tensors.push_back({.name = tensor.name,
                                .type = tensor.file_type,
                                .shape = tensor.values.shape,
                                .offset = manifest.bytes});
    manifest.bytes += round_up(tensor.bytes(), kTensorAlignment);
  }
  image.memory = allocate(manifest.bytes);
  Checksummer checksummer;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::span<std::byte> bytes = bytes_of(image, manifest.tensors[i]);
    const LazyTensor& values = tensors[i].values;
    if (values.stored && values.stored->type == tensors[i].file_type) {
      std::memcpy(bytes.data(), values.stored->bytes.data(), bytes.size());
    } else {
      values.encode(0, values.rows(), tensors[i].file_type, bytes.data());
    }
    checksummer.add(bytes);
    manifest.tensors[i].checksum = checksummer.finish();
  }
  Reporter silent;
  name_modules(image.open(source, silent), manifest);
  return image;
}

PeftFolder AdapterImage::open(const std::string& source, Reporter& reporter) const {
  std::vector<std::string> names;
  names.reserve(manifest.tensors.size());
  for (const ManifestTensor& tensor : manifest.tensors) names.push_back(tensor.name);
  const auto values = [this](std::size_t index) {
    const ManifestTensor& tensor = manifest.tensors[index];
    return StoredTensor{tensor.type, tensor.shape, bytes_of(*this, tensor)};
  };
  const Config config = Config::parse(manifest.texts.config, source + ": " + kAdapterConfigFile);
  return PeftFolder::of(PeftConfig(config, reporter), source, names, values, memory);
}

SharedImage::SharedImage(AdapterImage image)
    : bytes_(image.manifest.bytes),
      manifest_(dump_json(image.manifest.to_json())),
      memory_(std::move(image.memory)) {
  if (!set_pages_writable(memory_.get(), bytes_, false)) {
    fail("cannot make an adapter's memory read-only: {}", errno_text());
  }
}

// Its memory may be used again.
SharedImage::~SharedImage() {
  registrations_.clear();
  set_pages_writable(memory_.get(), bytes_, true);
}

RemoteMemory SharedImage::in(Domain& domain) const {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Registration>& registration = registrations_[&domain];
  if (!registration) {
    registration = domain.register_memory({memory_.get(), static_cast<std::size_t>(bytes_)},
                                          Domain::Access::ReadByOthers);
  }
  return registration->remote();
}

}  // namespace graft::fabric
