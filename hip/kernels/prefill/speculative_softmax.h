// Softmax::online_softmax, in the order that leaves least work between two groups of mma.sync. It assumes
// that no row needs a rescale, so the subtractions issue beside the comparisons that check this.
#pragma once

#include "attention/softmax.h"

namespace fmha {

template <class Traits>
class SpeculativeSoftmax {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  static constexpr int kRows = Scores::kRows;

 public:
  FMHA_DEVICE SpeculativeSoftmax(const Scores& scores, Softmax<Traits>& softmax, float scale)
      : softmax_(softmax), scale_(scale) {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) step_.subtracted[row] = softmax.row_max(row);
    subtract(scores);
  }

  // Whether the assumption holds in this lane.
  FMHA_DEVICE bool holds() const { return softmax_.keeps_every_row_max(values_); }

  FMHA_DEVICE Scores& exponents() { return values_; }

  // For when it does not hold in some lane, or the scores have changed since.
  FMHA_DEVICE void redo(Scores& scores, typename Mma::Output& output, uint32_t lane) {
    bool all_keep = true;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      step_.lane_max[row] = softmax_.lane_max(scores, row);
      all_keep &= softmax_.keeps_row_max(row, step_.lane_max[row], scale_);
    }
    if (isa::any(!all_keep)) softmax_.raise_row_max(scores, step_, lane, scale_).apply(output);
    subtract(scores);
  }

  // This adds them to the rows' sums too.
  FMHA_DEVICE const Scores& probabilities() {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row)
      softmax_.exponentiate(values_, row, [](float exponent) { return exponent; });
    return values_;
  }

 private:
  FMHA_DEVICE void subtract(const Scores& scores) {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      update_row(values_, row, [&](float, int column) {
        return softmax_.exponent(scores.get(row, column), scale_, step_.subtracted[row]);
      });
    }
  }

  Softmax<Traits>& softmax_;
  float scale_;
  typename Softmax<Traits>::Step step_;
  Scores values_;
};

}  // namespace fmha
