// Softmax over keys that arrive a step at a time, in registers.
#pragma once

#include "attention/wave.h"
#include "core/softmax_state.h"

namespace fmha {

template <class Tile>
class OnlineSoftmax {
  using A = Arch<Tile>;
  using Scores = typename A::Scores;
  static constexpr int kRows = Scores::kRows;

 public:
  FMHA_DEVICE OnlineSoftmax() {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) rows_[row] = {-kInfinity, 0.0f};
  }

  // What brings the output so far to the rows' new maxima.
  struct Corrections {
    float factor[kRows];
    bool needed;

    FMHA_DEVICE void apply(typename A::Output& output) const {
      // Maxima soon settle. Skipping changes no bit, since the factors are then 1.
      if (!isa::any(needed)) return;
      if constexpr (Tile::kLanes == 64) output.hold_until_here();
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        update_row(output, row, [&](float value, int) { return value * factor[row]; });
      }
    }
  };

  // Turns logits into weights, relative to each row's new maximum.
  FMHA_DEVICE Corrections weigh(Scores& scores, uint32_t lane) {
    Corrections corrections{};
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SoftmaxState& state = rows_[row];
      float max = state.max;
      FMHA_UNROLL
      for (int column = 0; column < Scores::kColumns; ++column) max = isa::max(max, scores.get(row, column));
      max = A::across_row(max, lane, [](float a, float b) { return isa::max(a, b); });

      const float origin = exponent_origin(max);
      corrections.needed |= max != state.max;
      corrections.factor[row] = isa::exp2(state.max - origin);
      state = {max, state.sum * corrections.factor[row]};
      update_row(scores, row, [&](float logit, int) {
        const float weight = isa::exp2(logit - origin);
        state.sum += weight;
        return weight;
      });
    }
    return corrections;
  }

  // Each lane has summed only its own columns so far.
  FMHA_DEVICE SoftmaxState total(int row, uint32_t lane) const {
    return {rows_[row].max, A::across_row(rows_[row].sum, lane, [](float a, float b) { return a + b; })};
  }

 private:
  SoftmaxState rows_[kRows];
};

}  // namespace fmha
