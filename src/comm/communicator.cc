#include "comm/communicator.h"

namespace graft {

std::vector<std::byte> gather_bytes(const RankGroup& group, std::span<const std::byte> own,
                                    std::span<const Index> sizes) {
  if (group.alone()) return {own.begin(), own.end()};
  std::vector<Range> ranges;
  for (const Index size : sizes) ranges.push_back({ranges.empty() ? 0 : ranges.back().end(), size});
  std::vector<std::byte> all(ranges.back().end());
  group.comm->wait(group.comm->all_gather(own.data(), all.data(), ranges));
  return all;
}

std::vector<std::string> gather_texts(const RankGroup& group, std::string_view own) {
  const std::vector<Index> sizes = gather_values<Index>(group, std::ssize(own));
  const std::vector<std::byte> all = gather_bytes(group, std::as_bytes(std::span(own)), sizes);
  std::vector<std::string> texts;
  const auto* next = reinterpret_cast<const char*>(all.data());
  for (const Index size : sizes) {
    texts.emplace_back(next, next + size);
    next += size;
  }
  return texts;
}

std::string broadcast_text(const RankGroup& group, std::string_view own) {
  return gather_texts(group, group.rank == 0 ? own : "").front();
}

}  // namespace graft
