#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <type_traits>
#include <vector>

#include "platform/error.h"

namespace graft {

class Pass;

/// The backward steps of the operations that have run, newest last. Its memory is reused, so a
/// warm pass allocates nothing.
class Tape {
 public:
  /// A copy of `object` that lives until `clear`.
  template <class T>
  T* keep(const T& object) {
    static_assert(std::is_trivially_destructible_v<T> && sizeof(T) <= sizeof(Page));
    return new (allocate(sizeof(T))) T(object);
  }

  /// The same for `count` default values.
  template <class T>
  std::span<T> keep_array(std::size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    ensure(count * sizeof(T) <= sizeof(Page), "an array to fit a page of the tape");
    auto* values = static_cast<T*>(allocate(count * sizeof(T)));
    std::uninitialized_value_construct_n(values, count);
    return {values, count};
  }

  /// `backward` takes a Pass&, and captures by value.
  template <class Backward>
  void record(const Backward& backward) {
    steps_.push_back({keep(backward), [](const void* closure, Pass& pass) {
                        (*static_cast<const Backward*>(closure))(pass);
                      }});
  }

  std::size_t mark() const { return steps_.size(); }

  /// Runs and drops the steps that were recorded since `mark`.
  void unwind(std::size_t mark, Pass& pass) {
    for (; steps_.size() > mark; steps_.pop_back()) steps_.back().run(steps_.back().closure, pass);
  }

  void clear() {
    steps_.clear();
    pages_used_ = 0;
    free_ = 0;
  }

 private:
  using Page = std::array<std::max_align_t, 2048>;

  struct Step {
    const void* closure;
    void (*run)(const void*, Pass&);
  };

  void* allocate(std::size_t bytes) {
    const std::size_t units = (bytes + sizeof(std::max_align_t) - 1) / sizeof(std::max_align_t);
    if (units > free_) {
      if (pages_used_ == pages_.size()) pages_.push_back(std::make_unique<Page>());
      free_ = pages_[pages_used_++]->size();
    }
    free_ -= units;
    return &(*pages_[pages_used_ - 1])[free_];
  }

  std::vector<Step> steps_;
  std::vector<std::unique_ptr<Page>> pages_;
  std::size_t pages_used_ = 0;
  std::size_t free_ = 0;
};

}  // namespace graft
