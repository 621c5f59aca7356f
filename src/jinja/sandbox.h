#pragma once

#include <array>
#include <cstddef>
#include <ctime>
#include <memory>
#include <memory_resource>
#include <span>
#include <string_view>
#include <type_traits>
#include <unordered_map>

#include "jinja/limits.h"
#include "jinja/value.h"

namespace graft::jinja {

/// The memory, the limits and the clock of one rendering. Nothing is freed before its end, so
/// values need no reference counts. Passing a limit throws InputError.
class Sandbox {
 public:
  Sandbox(const Limits& limits, const std::tm& now) : limits_(limits), now_(now) {}

  const std::tm& now() const { return now_; }

  template <class T>
  std::span<T> allocate(std::size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= alignof(Value));
    T* first = static_cast<T*>(reserve(count, sizeof(T)));
    std::uninitialized_default_construct_n(first, count);
    return {first, count};
  }

  template <class T>
  T& make(const T& object) {
    return allocate<T>(1)[0] = object;
  }

  Value copy(std::string_view text, bool markup = false);
  Value copy(Kind kind, Values items);

  /// Long results get room to grow in place, so that `ns.text = ns.text + more` in a loop takes
  /// linear time and memory.
  std::string_view concatenate(std::string_view left, std::string_view right);
  Values concatenate(Values left, Values right);

  void spend(std::size_t steps) {
    steps_ += steps;
    if (steps_ > limits_.steps) refuse_steps();
  }
  void spend_on_text(std::size_t bytes) { spend(bytes / 32); }

  void check_text_size(std::size_t bytes) const {
    if (bytes > limits_.text_bytes) refuse_text();
  }

  /// One step, and one level of recursion for as long as it lives.
  class Level {
   public:
    explicit Level(Sandbox& sandbox) : sandbox_(sandbox) {
      sandbox.spend(1);
      if (++sandbox.depth_ > sandbox.limits_.depth) sandbox.refuse_depth();
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --sandbox_.depth_; }

   private:
    Sandbox& sandbox_;
  };

 private:
  struct Room {
    std::byte* start;
    std::size_t bytes;
  };

  void* reserve(std::size_t count, std::size_t size);
  template <class T>
  std::span<const T> join(std::span<const T> left, std::span<const T> right);
  [[noreturn]] void refuse_steps() const;
  [[noreturn]] void refuse_text() const;
  [[noreturn]] void refuse_depth() const;

  Limits limits_;
  std::tm now_;
  std::size_t steps_ = 0;
  std::size_t bytes_ = 0;
  int depth_ = 0;
  std::array<std::byte, 8192> first_block_;
  std::pmr::monotonic_buffer_resource memory_{first_block_.data(), first_block_.size()};
  /// The spare room after concatenations, by the address at which they end.
  std::unordered_map<const void*, Room> room_;
};

}  // namespace graft::jinja
