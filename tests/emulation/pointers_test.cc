#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <memory>

#include "backend/cuda/gemms.h"
#include "backend/cuda/launcher.h"
#include "backend/gpu.h"

namespace graft::cuda {
namespace {

/// The emulated GPU could read the host's memory, so only its check tells these launches apart.
class Pointers : public ::testing::Test {
 protected:
  /// `launch` gets memory of the device, which must pass, and then of the host.
  void expect_only_the_hosts_refused(FunctionRef<void(std::byte*)> launch) {
    const auto run = [&](std::byte* memory) {
      launch(memory);
      queue_->finish();
    };
    run(zeros_.get());
    EXPECT_DEATH(run(host_.get()), "no address of the host's memory");
  }

  static Matrix one_value(std::byte* memory) { return Matrix::dense(memory, DType::F32, 1, 1); }

  /// Of two experts without rows.
  Integers starts() const { return {reinterpret_cast<std::int32_t*>(zeros_.get()), 3}; }

  const Matrix* last_expert_in(std::byte* memory) {
    return gpu_.staged_matrices(2, [&](Index i) { return i == 0 ? zero_ : one_value(memory); });
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>(find_gpus().front());
  Launcher gpu_{queue_, DType::F32};
  Buffer host_ = allocate_host(64);
  Buffer zeros_ = queue_->allocate(64);
  Matrix zero_ = one_value(zeros_.get());
};

// A list of odd length ends in half a word, and the other half is whatever lay there before.
TEST_F(Pointers, ANumberBesideHalfAnOldAddressIsNone) {
  const auto [lower, upper] = std::bit_cast<std::array<float, 2>>(host_.get());
  const auto send = [&](std::span<const float> list) {
    gpu_.launch(kernel::copy_words, over_items(std::ssize(list)),
                {gpu_.staged(list), zero_.floats()});
    queue_->finish();
  };
  EXPECT_EXIT((send(std::array{0.0F, upper}), send(std::array{lower}), std::_Exit(0)),
              ::testing::ExitedWithCode(0), "");
}

TEST_F(Pointers, InAnArgument) {
  expect_only_the_hosts_refused(
      [&](std::byte* memory) { gpu_.launch(kernel::fill, over_items(1), {one_value(memory)}); });
}

TEST_F(Pointers, InAnArrayOfTerms) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    Gemm gemm{.out = zero_};
    gpu_.launch(kernel::few_rows, over_teams(1, 1),
                gemm.add(zero_, zero_).add(one_value(memory), zero_));
  });
}

TEST_F(Pointers, ToAList) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    gpu_.launch(kernel::copy_words, over_items(1),
                {{one_value(memory).floats(), 1}, zero_.floats()});
  });
}

TEST_F(Pointers, ToTheLastSpansPages) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    const std::array<Span, 2> spans{{{}, {.pages = {reinterpret_cast<std::int32_t*>(memory), 1}}}};
    gpu_.launch(kernel::span_sums, over_items(1),
                {queue_->stage(std::span<const Span>(spans)), zero_, zero_});
  });
}

TEST_F(Pointers, InAMatrixsScales) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    const Scales scales{.factors = memory};
    Matrix scaled = zero_;
    scaled.scales = &scales;
    gpu_.convert(scaled, zero_);
  });
}

TEST_F(Pointers, ToAnExpertsWeights) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    gpu_.launch(kernel::grouped_few_rows, over_teams(1, 1),
                {.starts = starts(), .out = zero_, .terms = {{{zero_, last_expert_in(memory)}}}});
  });
}

TEST_F(Pointers, ToAnExpertsGradient) {
  expect_only_the_hosts_refused([&](std::byte* memory) {
    gpu_.launch(kernel::grouped_gradient_f32, over_tiles(1, 1),
                {starts(), zero_, zero_, last_expert_in(memory)});
  });
}

}  // namespace
}  // namespace graft::cuda
