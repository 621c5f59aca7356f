// Reads the input as a store's answer: an offer and a manifest. The hash is mended, so that what
// lies behind its check is reached too.
#include <cstdint>
#include <cstdlib>

#include "fabric/image.h"
#include "fabric/message.h"
#include "fabric/protocol.h"

namespace graft::fabric {
namespace {

constexpr Index kMaxToOpen = 1 << 20;

void insist(bool holds) {
  if (!holds) std::abort();
}

void read_manifest(Json json) {
  Manifest manifest = Manifest::parse_unverified(json);
  Index end = 0;
  for (const ManifestTensor& tensor : manifest.tensors) {
    insist(tensor.offset >= end && tensor.offset % kTensorAlignment == 0 && tensor.bytes() > 0);
    end = tensor.offset + tensor.bytes();
  }
  insist(end > 0 && end <= manifest.bytes && manifest.bytes <= kMaxImageBytes);
  json["hash"] = to_hex(manifest.content_hash());
  insist(Manifest::parse(json).to_json() == manifest.to_json());
  insist(Manifest::parse(manifest.to_json()).content_hash() == manifest.content_hash());
  if (manifest.bytes > kMaxToOpen) return;
  // From the heap, where the sanitizer knows its end.
  const auto bytes = std::make_shared<std::vector<std::byte>>(manifest.bytes);
  Reporter silent;
  AdapterImage{std::move(manifest), Buffer(bytes, bytes->data())}.open("input", silent);
}

void read_answer(std::string_view text) {
  const Json body = parse_json(text, "input");
  check_protocol(body);
  const Message fields(body, "input");
  const Offer offer = Offer::parse(fields.any("offer"));
  insist(Offer::parse(offer.to_json()).to_json() == offer.to_json());
  read_manifest(fields.any("manifest"));
}

}  // namespace
}  // namespace graft::fabric

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    graft::fabric::read_answer({reinterpret_cast<const char*>(data), size});
  } catch (const graft::fabric::TransferError&) {
    // A refusal is a right answer.
  } catch (const graft::InputError&) {
    // So is this one.
  }
  return 0;
}
