#include "server/state/publication.h"

#include "fabric/message.h"
#include "fabric/protocol.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::server {

Publication Publication::read(const Path& file) {
  const auto mapped = std::make_shared<const MappedFile>(file);
  return parse(mapped->bytes(), mapped);
}

Publication Publication::parse(std::span<const std::byte> bytes,
                               const std::shared_ptr<const void>& owner) try {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const std::size_t line = text.substr(0, fabric::kMaxReplyBytes).find('\n') + 1;
  const Json head = parse_json(text.substr(0, line), "its first line");
  fabric::check_protocol(head);
  const fabric::Message fields(head, "its first line");
  fabric::Manifest manifest = fabric::Manifest::parse(fields.any("manifest"));
  bytes = bytes.subspan(line);
  if (line % fabric::kTensorAlignment != 0 || std::ssize(bytes) != manifest.bytes) {
    fail_input("its size is not that of its manifest");
  }
  Checksummer checksummer;
  for (const fabric::ManifestTensor& tensor : manifest.tensors) {
    checksummer.add(bytes.subspan(tensor.offset, tensor.bytes()));
    if (checksummer.finish() != tensor.checksum) {
      fail_input("tensor '{:.200}' does not match its checksum", tensor.name);
    }
  }
  const std::string& name = fields.text("name");
  // A pulled image is only read.
  Buffer memory(owner, const_cast<std::byte*>(bytes.data()));
  return {name,
          std::make_shared<const PulledAdapter>(
              PulledAdapter{{std::move(manifest), std::move(memory)},
                            fmt::format("the published '{:.200}'", name),
                            {.step = fields.count("step", std::numeric_limits<Index>::max())}}),
          fields.fixed_hex<Digest>("pinned")};
} catch (const fabric::TransferError& error) {
  throw InputError(error.what());
}

void Publication::write(const Path& file) const {
  const fabric::Manifest& manifest = adapter->image.manifest;
  std::string head = fabric::write_message(
      {{"name", name}, {"step", adapter->provenance.step.value()}, {"pinned", to_hex(pinned)}},
      dump_json(manifest.to_json()));
  head.resize(round_up(std::ssize(head) + 1, fabric::kTensorAlignment), ' ');
  head.back() = '\n';
  AtomicFile out(file, AtomicFile::Draft::Unnamed);
  out.write(head);
  out.write(std::span(adapter->image.memory.get(), manifest.bytes));
  out.commit();
}

}  // namespace graft::server
