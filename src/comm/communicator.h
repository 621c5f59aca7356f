#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "base/range.h"
#include "tensor/matrix.h"

namespace graft {

/// Names a transfer that has started. 0 is one that has ended.
using Ticket = std::uint64_t;

/// Transfers among some ranks, each of which must start the same collectives in the same order. A
/// transfer goes on in the background, and its memory is off limits until `wait`. Lists of ranges
/// have one for each rank, and are read before the call returns.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// The ranks that give the same color, in their present order. It waits for all.
  virtual std::unique_ptr<Communicator> split(int color) = 0;

  /// Each rank's range of `whole` gets its `own` bytes, which may lie there already.
  virtual Ticket all_gather(const std::byte* own, std::byte* whole,
                            std::span<const Range> ranges) = 0;

  /// Each rank is sent its range of `from`, and fills its range of `to`. Both count in `unit`
  /// bytes.
  virtual Ticket all_to_all(const std::byte* from, std::span<const Range> sent, std::byte* to,
                            std::span<const Range> received, Index unit) = 0;

  /// Sums in place. Every rank gets the same bits.
  virtual Ticket all_reduce(std::span<float> values) = 0;

  /// Between two ranks, messages arrive in order.
  virtual Ticket send(std::span<const std::byte> bytes, int to) = 0;
  virtual Ticket receive(std::span<std::byte> bytes, int from) = 0;

  /// Sends and receives between these two go on together, even where transfers otherwise take
  /// turns. None may be waited for before the end. Ending twice does nothing.
  virtual void begin_exchange() {}
  virtual void end_exchange() {}

  virtual void wait(Ticket ticket) = 0;
};

/// What a rank receives in a sum of this many bytes, by the best algorithms.
inline Index all_reduce_bytes(Index bytes, int ranks) { return 2 * bytes * (ranks - 1) / ranks; }

/// Some ranks, and this one's place among them.
struct RankGroup {
  int rank = 0;
  int size = 1;
  /// Null for a rank that is alone, and while a run is only planned.
  Communicator* comm = nullptr;
  /// For the backend's memory. On the CPU it is the same.
  Communicator* device = comm;

  bool alone() const { return size == 1; }
};

/// Each rank's bytes, one after the other. They have `sizes`. These functions wait.
std::vector<std::byte> gather_bytes(const RankGroup& group, std::span<const std::byte> own,
                                    std::span<const Index> sizes);

template <class Value>
  requires std::is_trivially_copyable_v<Value>
std::vector<Value> gather_values(const RankGroup& group, const Value& own) {
  const std::vector<Index> sizes(group.size, sizeof own);
  std::vector<Value> values(group.size);
  std::ranges::copy(gather_bytes(group, std::as_bytes(std::span(&own, 1)), sizes),
                    reinterpret_cast<std::byte*>(values.data()));
  return values;
}

std::vector<std::string> gather_texts(const RankGroup& group, std::string_view own);

/// The first rank's.
std::string broadcast_text(const RankGroup& group, std::string_view own);

}  // namespace graft
