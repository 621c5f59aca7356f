#include "jinja/sandbox.h"

#include <algorithm>

#include "platform/error.h"

namespace graft::jinja {

void* Sandbox::reserve(std::size_t count, std::size_t size) {
  if (count > (limits_.memory_bytes - bytes_) / size) {
    fail_input("rendering passes the limit of {} MiB of memory", limits_.memory_bytes >> 20);
  }
  bytes_ += count * size;
  return memory_.allocate(std::max<std::size_t>(count * size, 1), alignof(Value));
}

Value Sandbox::copy(std::string_view text, bool markup) {
  check_text_size(text.size());
  const std::span<char> copied = allocate<char>(text.size());
  std::copy(text.begin(), text.end(), copied.data());
  return Value::string({copied.data(), copied.size()}, markup);
}

Value Sandbox::copy(Kind kind, Values items) {
  const std::span<Value> copied = allocate<Value>(items.size());
  std::copy(items.begin(), items.end(), copied.data());
  return Value::sequence(kind, copied);
}

template <class T>
std::span<const T> Sandbox::join(std::span<const T> left, std::span<const T> right) {
  constexpr std::size_t kLongBytes = 1024;
  if (left.empty()) return right;
  if (right.empty()) return left;
  const std::size_t count = left.size() + right.size();
  const bool is_long = left.size_bytes() >= kLongBytes;
  const auto found = is_long ? room_.find(left.data() + left.size()) : room_.end();
  const T* first = left.data();
  Room room{};
  if (found != room_.end() && found->second.bytes >= right.size_bytes()) {
    room = found->second;
    room_.erase(found);
  } else {
    const std::size_t capacity = is_long ? count + count / 2 : count;
    T* fresh = static_cast<T*>(reserve(capacity, sizeof(T)));
    first = fresh;
    room.start =
        reinterpret_cast<std::byte*>(std::uninitialized_copy_n(left.data(), left.size(), fresh));
    room.bytes = (capacity - left.size()) * sizeof(T);
  }
  std::uninitialized_copy_n(right.data(), right.size(), reinterpret_cast<T*>(room.start));
  room = {room.start + right.size_bytes(), room.bytes - right.size_bytes()};
  if (room.bytes > 0) room_.emplace(room.start, room);
  return {first, count};
}

std::string_view Sandbox::concatenate(std::string_view left, std::string_view right) {
  check_text_size(left.size() + right.size());
  const std::span<const char> joined = join<char>(left, right);
  return {joined.data(), joined.size()};
}

Values Sandbox::concatenate(Values left, Values right) { return join(left, right); }

void Sandbox::refuse_steps() const {
  fail_input("rendering passes the limit of {} steps", limits_.steps);
}

void Sandbox::refuse_text() const {
  fail_input("a text passes the limit of {} MiB", limits_.text_bytes >> 20);
}

void Sandbox::refuse_depth() const {
  fail_input("recursion passes the limit of {} levels", limits_.depth);
}

}  // namespace graft::jinja
