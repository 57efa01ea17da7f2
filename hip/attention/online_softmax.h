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

  // Turns logits into weights relative to each row's new maximum, and brings `output` to the same.
  FMHA_DEVICE void update(Scores& scores, typename A::Output& output, uint32_t lane) {
    float corrections[kRows];
    bool grew = false;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SoftmaxState& state = rows_[row];
      float max = state.max;
      FMHA_UNROLL
      for (int column = 0; column < Scores::kColumns; ++column) max = isa::max(max, scores.get(row, column));
      max = A::across_row(max, lane, [](float a, float b) { return isa::max(a, b); });

      const float origin = exponent_origin(max);
      grew |= max != state.max;
      corrections[row] = isa::exp2(state.max - origin);
      state = {max, state.sum * corrections[row]};
      update_row(scores, row, [&](float logit, int) {
        const float weight = isa::exp2(logit - origin);
        state.sum += weight;
        return weight;
      });
    }
    // Maxima soon settle. Skipping changes no bit, since the corrections are then 1.
    if (!isa::any(grew)) return;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      update_row(output, row, [&](float value, int) { return value * corrections[row]; });
    }
  }

  // Each lane has summed only its own columns so far.
  FMHA_DEVICE SoftmaxState total(int row, uint32_t lane) const {
    return {rows_[row].max, A::across_row(rows_[row].sum, lane, [](float a, float b) { return a + b; })};
  }

 private:
  SoftmaxState rows_[kRows];
};

}  // namespace fmha
