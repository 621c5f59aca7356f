#pragma once

#include <memory>
#include <vector>

#include "tensor/matrix.h"

namespace graft {

/// An order in which a file keeps what transformers numbers otherwise. A default one changes
/// nothing.
class Order {
 public:
  Order() = default;

  /// `size` places, of which stored place i holds transformers' `model_place(i)`. The pattern
  /// repeats after them, so one serves all heads or all experts.
  template <class Place>
  Order(Index size, const Place& model_place) {
    auto places = std::make_shared<std::vector<Index>>(2 * size);
    for (Index stored = 0; stored < size; ++stored) {
      (*places)[stored] = model_place(stored);
      (*places)[size + (*places)[stored]] = stored;
    }
    places_ = std::move(places);
  }

  explicit operator bool() const { return places_ != nullptr; }

  /// Which of transformers' places this stored one holds.
  Index model(Index stored) const { return look_up(stored, 0); }
  /// The inverse.
  Index stored(Index model) const { return look_up(model, 1); }

 private:
  Index look_up(Index place, Index direction) const {
    if (places_ == nullptr) return place;
    const Index size = std::ssize(*places_) / 2;
    return place - place % size + (*places_)[direction * size + place % size];
  }

  std::shared_ptr<const std::vector<Index>> places_;
};

/// In each head the columns that RoPE pairs are neighbours, where transformers has them half a head
/// apart.
inline Order paired_order(Index head_size) {
  return {head_size, [=](Index place) { return place / 2 + place % 2 * (head_size / 2); }};
}

/// How a file's form of a module differs from transformers'. Each step can be undone.
struct StoredForm {
  /// The last two axes of the weight are swapped.
  bool transposed = false;
  /// Of the outputs, which are also a bias's values, a vector's, and a convolution's channels.
  Order outputs;
  Order inputs;
  /// Added to each of a norm's weights.
  float offset = 0;
};

}  // namespace graft
