#include "backend/checks.h"

#include <gtest/gtest.h>

#include <vector>

#include "tensor/arena.h"

namespace graft {
namespace {

template <class Op>
using Breach = void (*)(Op&);

/// The matrices come from a counting arena, so a check that read one would crash.
class Checks : public ::testing::Test {
 protected:
  Matrix f32(Index rows, Index cols) { return arena_.take(DType::F32, rows, cols); }
  Matrix bf16(Index rows, Index cols) { return arena_.take(DType::BF16, rows, cols); }

  static void check_one(const Gemm& gemm) { check(Matmul{{&gemm, 1}}, DType::BF16); }

  template <class Op>
  static void check_one(const Op& op) {
    check(op, DType::BF16);
  }

  template <class Op>
  static bool passes(const Op& op) {
    try {
      check_one(op);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  /// Expects `op` to pass, but not with any one of `matrices` a row short, a column short, of
  /// another type, or with rows that overlap.
  template <class Op>
  static void expect_exact(const Op& op, const std::vector<Matrix Op::*>& matrices) {
    check_one(op);
    const std::vector<Breach<Matrix>> breaches{
        [](Matrix& m) { --m.rows; }, [](Matrix& m) { --m.cols; },
        [](Matrix& m) { m.type = DType::F16; },
        [](Matrix& m) { (m.rows > 1 ? m.row_stride : m.col_stride) = 0; }};
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      for (std::size_t j = 0; j < breaches.size(); ++j) {
        Op broken = op;
        breaches[j](broken.*matrices[i]);
        EXPECT_FALSE(passes(broken)) << "matrix " << i << ", breach " << j;
      }
    }
  }

  template <class Op>
  static void expect_refused(const Op& op, const std::vector<Breach<Op>>& breaches) {
    check_one(op);
    for (std::size_t i = 0; i < breaches.size(); ++i) {
      Op broken = op;
      breaches[i](broken);
      EXPECT_FALSE(passes(broken)) << "breach " << i;
    }
  }

 private:
  Arena arena_;
};

TEST_F(Checks, Matmul) {
  Gemm gemm{.out = bf16(4, 6), .bias = f32(1, 6)};
  gemm.add(bf16(4, 5), f32(6, 5).transposed());
  expect_exact(gemm, {&Gemm::out, &Gemm::bias});
  expect_refused(
      gemm,
      {[](Gemm& p) { p.term_count = 0; }, [](Gemm& p) { p.term_list[0].a.type = DType::F32; },
       [](Gemm& p) { --p.term_list[0].b.rows; }, [](Gemm& p) { p.term_list[0].b.data = nullptr; },
       [](Gemm& p) { p.term_list[0].a.data = p.out.data; }});
  EXPECT_FALSE(passes(Matmul{std::vector{gemm, gemm}}));
  gemm.out = f32(6, 4).transposed();
  EXPECT_FALSE(passes(gemm));
  gemm.bias = {};
  EXPECT_TRUE(passes(gemm));
}

TEST_F(Checks, CopyRows) {
  using Rows = std::vector<std::int32_t>;
  const Matrix table = f32(100000, 4);
  const Matrix rows = bf16(3, 4);
  expect_exact(Copy{f32(3, 4), rows}, {&Copy::to});
  Copy scaled{.from = f32(3, 4), .to = rows, .row_scales = f32(3, 1)};
  expect_refused(scaled,
                 {[](Copy& c) { --c.row_scales.rows; }, [](Copy& c) { --c.row_scales.cols; },
                  [](Copy& c) { c.row_scales.type = DType::F16; }});
  scaled.row_scales.row_stride = 0;
  EXPECT_TRUE(passes(scaled)) << "one scale for all rows";
  EXPECT_TRUE(passes(Copy{table, rows, Rows{99999, 0, 0}}));
  EXPECT_FALSE(passes(Copy{table, rows, Rows{100000, 0, 0}}));
  EXPECT_FALSE(passes(Copy{table, rows, Rows{0, -1, 0}}));
  EXPECT_FALSE(passes(Copy{table, rows, Rows{0, 1, 2, 3}}));
  EXPECT_FALSE(passes(Copy{table, rows, Rows{0, 1, 2}, Rows{0, 1}}));
  EXPECT_TRUE(passes(Copy{rows, table, {}, Rows{65536, 0, 32768}}));
  EXPECT_FALSE(passes(Copy{rows, table, {}, Rows{70000, 0, 70000}}));
  EXPECT_TRUE(passes(Copy{rows, table, {}, Rows{70000, 0, 70000}, true}));
  EXPECT_FALSE(passes(Copy{rows, table, {}, Rows{0, 1, 100000}, true}));
}

TEST_F(Checks, Norm) {
  const Norm op{f32(3, 12), f32(1, 4), f32(1, 4), 0, true, bf16(3, 12), bf16(3, 12), f32(3, 3)};
  expect_exact(op, {&Norm::x, &Norm::weight, &Norm::bias, &Norm::y, &Norm::normalized,
                    &Norm::inverse_deviation});
  expect_refused(op, {[](Norm& n) { n.normalized = {}; }, [](Norm& n) { n.epsilon = -1; },
                      [](Norm& n) { n.weight.cols = n.bias.cols = 0; }});
  expect_refused(Norm{.x = op.x, .weight = f32(1, 12), .y = op.y, .group = 4},
                 {[](Norm& n) { n.group = 5; }, [](Norm& n) { n.group = -4; },
                  [](Norm& n) { n.weight.cols = 4; }});
  using Back = NormBackward;
  expect_exact(Back{bf16(3, 12), op.normalized, op.inverse_deviation, op.weight, true, f32(3, 12),
                    false, f32(1, 4), f32(1, 4)},
               {&Back::dy, &Back::normalized, &Back::inverse_deviation, &Back::weight, &Back::dx,
                &Back::dweight, &Back::dbias});
}

TEST_F(Checks, Rope) {
  const std::vector<std::int32_t> positions(3);
  const std::vector<float> frequencies(2);
  expect_exact(RopeTable{positions, frequencies, f32(3, 4)}, {&RopeTable::table});
  const Rope op{bf16(3, 12), f32(3, 4), 6};
  expect_exact(op, {&Rope::x, &Rope::table});
  expect_refused(op, {[](Rope& r) { r.head_size = 2; }, [](Rope& r) { r.head_size = 0; },
                      [](Rope& r) { r.first_col = 3; }, [](Rope& r) { r.first_col = -1; }});
}

TEST_F(Checks, Attention) {
  const std::vector<Span> spans{{0, 2}, {2, 3}};
  const Attention op{bf16(5, 24), bf16(5, 12), bf16(5, 12), spans, 6, 1, 0, bf16(5, 24), f32(5, 4)};
  expect_exact(op, {&Attention::q, &Attention::k, &Attention::v, &Attention::out, &Attention::lse});
  expect_refused(op, {[](Attention& a) { a.scale = 0; }, [](Attention& a) { a.window = -1; },
                      [](Attention& a) { a.soft_cap = -1; }, [](Attention& a) { a.head_size = 3; },
                      [](Attention& a) { a.spans = a.spans.first(1); },
                      [](Attention& a) { a.spans = a.spans.last(1); },
                      [](Attention& a) { a.k.rows = a.v.rows = 4; }});
  using Back = AttentionBackward;
  const Back back{op, bf16(5, 24), bf16(5, 24), bf16(5, 12), bf16(5, 12)};
  expect_exact(back, {&Back::dout, &Back::dq, &Back::dk, &Back::dv});
  expect_refused(back, {[](Back& b) { b.forward.lse = {}; }});
}

TEST_F(Checks, AttentionWithEverything) {
  const std::vector<Span> spans{{0, 1}, {1, 64}};
  Attention op{bf16(65, 24), bf16(65, 12), bf16(65, 10), spans, 6, 1, 0, bf16(65, 20), f32(65, 4)};
  op.sinks = f32(1, 4);
  op.selection = {reinterpret_cast<const std::uint32_t*>(f32(65, 1).data), 1, 2};
  op.remainder = bf16(65, 20);
  expect_exact(op, {&Attention::v, &Attention::out, &Attention::sinks, &Attention::remainder});
  expect_refused(op,
                 {[](Attention& a) { a.chunk = -1; }, [](Attention& a) { a.selection.group = 1; },
                  [](Attention& a) { a.selection.group = 0; }});
  using Back = AttentionBackward;
  const Back back{op, bf16(65, 20), bf16(65, 24), bf16(65, 12), bf16(65, 10), f32(1, 4)};
  expect_exact(back, {&Back::dout, &Back::dv, &Back::dsinks});
  expect_refused(back, {[](Back& b) { b.forward.sinks = {}; }});
}

TEST_F(Checks, PagesOfACache) {
  const Matrix cache = bf16(3 * kPageTokens, 6);
  const auto fits = [&](Index past, const std::vector<std::int32_t>& pages) {
    const Span span{0, 2, past, pages};
    return passes(Attention{bf16(2, 6), cache, cache, {&span, 1}, 6, 1, 0, bf16(2, 6)});
  };
  EXPECT_TRUE(fits(kPageTokens - 2, {2}));
  EXPECT_FALSE(fits(kPageTokens - 1, {2}));
  EXPECT_TRUE(fits(kPageTokens - 1, {2, 0}));
  EXPECT_FALSE(fits(kPageTokens - 1, {2, 3}));
  EXPECT_FALSE(fits(0, {-1}));
  EXPECT_FALSE(fits(1, {}));
}

TEST_F(Checks, Elementwise) {
  const auto x = [&] { return bf16(3, 5); };
  expect_exact(Activation{{}, x(), x(), x()}, {&Activation::x, &Activation::up, &Activation::y});
  expect_refused(Activation{Nonlinearity::SoftCap, f32(3, 5), {}, f32(3, 5), 2},
                 {[](Activation& a) { a.soft_cap = 0; }, [](Activation& a) { a.function = {}; }});
  using Back = ActivationBackward;
  const Back back{{}, x(), x(), x(), x(), x()};
  expect_exact(back, {&Back::x, &Back::up, &Back::dy, &Back::dx, &Back::dup});
  expect_refused(back, {[](Back& b) { b.dup = {}; }, [](Back& b) { b.up = {}; },
                        [](Back& b) { b.function = Nonlinearity::SoftCap; }});
  const std::vector<std::uint64_t> keys(3);
  const Dropout dropout{x(), x(), keys};
  expect_exact(dropout, {&Dropout::from, &Dropout::to});
  expect_refused(dropout, {[](Dropout& d) { d.rate = 1; }, [](Dropout& d) { d.token_keys = {}; }});
  expect_exact(ColumnSums{x(), f32(1, 5)}, {&ColumnSums::sums});
  EXPECT_FALSE(passes(Fill{x()}));
}

TEST_F(Checks, Loss) {
  std::vector<std::int32_t> labels{0, 700, 2};
  const Matrix state = f32(3, SoftmaxState::kColumns);
  const FoldLogits fold{f32(3, 9), 0, labels, state, bf16(3, 9), f32(3, 5)};
  expect_exact(fold, {&FoldLogits::logits, &FoldLogits::state, &FoldLogits::weights});
  expect_refused(fold, {[](FoldLogits& f) { f.mixture = {}; }, [](FoldLogits& f) { f.labels = {}; },
                        [](FoldLogits& f) { --f.mixture.rows; }});
  const std::vector<float> dlogprobs(3);
  expect_exact(FinishLogprobs{state, f32(3, 1), f32(3, 5), bf16(3, 5), dlogprobs},
               {&FinishLogprobs::state, &FinishLogprobs::logprobs, &FinishLogprobs::mixture,
                &FinishLogprobs::label_rows});
  expect_exact(LogitGradient{fold.logits, 0, labels, state, dlogprobs, bf16(3, 9)},
               {&LogitGradient::logits, &LogitGradient::state, &LogitGradient::dlogits});
  labels[1] = -100;
  EXPECT_FALSE(passes(fold));
}

TEST_F(Checks, Update) {
  expect_exact(SumSquares{f32(1, 7), f32(1, 1)}, {&SumSquares::sum});
  const Update op{f32(1, 7), f32(1, 7), f32(1, 7), f32(1, 7)};
  expect_exact(
      op, {&Update::weights, &Update::gradient, &Update::first_moment, &Update::second_moment});
  expect_refused(op, {[](Update& u) { u.step = 0; }, [](Update& u) { u.beta2 = 1; },
                      [](Update& u) { u.first_moment = {}; }});
}

}  // namespace
}  // namespace graft
