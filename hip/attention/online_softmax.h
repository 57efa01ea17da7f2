// Softmax over keys that arrive a step at a time, in registers.
#pragma once

#include "attention/warp.h"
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
    for (int row = 0; row < kRows; ++row) {
      rows_[row] = {-kInfinity, 0.0f};
      output_scales_[row] = 1.0f;
    }
  }

  // What brings the output so far to the rows' new maxima.
  struct Corrections {
    float factor[kRows];
    bool needed;

    FMHA_DEVICE void apply(typename A::Output& output) const {
      // Maxima soon settle. Skipping changes no bit, since the factors are then 1.
      if (!isa::any(needed)) return;
      output.hold_until_here();
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) scale_row(output, row, factor[row]);
      output.hold_until_here();
    }
  };

  // Turns logits into probabilities, relative to each row's new maximum.
  FMHA_DEVICE Corrections exponentiate(Scores& scores, uint32_t lane) {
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
      float step_sum = -0.0f;  // adding to this zero takes no instruction
      update_row(scores, row, [&](float logit, int) {
        const float probability = isa::exp2(logit - origin);
        step_sum += probability;
        return probability;
      });
      state = {max, state.sum * corrections.factor[row] + step_sum};
    }
    return corrections;
  }

  // V's descales per slot go into the probabilities, since V times its descale need not fit 16 bits.
  // Lane l passes that of the step's key l % 32.
  FMHA_DEVICE void descale(Scores& probabilities, float own_descale, uint32_t lane,
                           Corrections& corrections) {
    // gfx942's rounding of probabilities to bf16 can lose any other NaN.
    scale_by_key<Tile>(probabilities, own_descale == own_descale ? own_descale : quiet_nan(), lane);
    if constexpr (kScalesOutput) fit_to_fp16(probabilities, lane, corrections);
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row)
      update_row(probabilities, row, [](float w, int) { return pinned(w); });
  }

  // What 1 in a row's accumulated output stands for.
  FMHA_DEVICE float output_scale(int row) const { return kScalesOutput ? output_scales_[row] : 1.0f; }

  // Each lane has summed only its own columns so far.
  FMHA_DEVICE SoftmaxState total(int row, uint32_t lane) const {
    return {rows_[row].max, A::across_row(rows_[row].sum, lane, [](float a, float b) { return a + b; })};
  }

  FMHA_DEVICE void set_total_sum(int row, uint32_t lane, float sum) {
    rows_[row].sum = A::part_of(lane) == 0 ? sum : 0.0f;
  }

 private:
  static constexpr bool kScalesOutput = Tile::kTakesSlotDescales && Tile::kType == DType::f16;

  static FMHA_DEVICE void scale_row(typename A::Output& output, int row, float factor) {
    if constexpr (Tile::kLanes == 64) {
      // Whole blocks, or the compiler may not pair the multiplications.
      FMHA_UNROLL
      for (auto& block : output.block) block *= factor;
    } else {
      update_row(output, row, [&](float value, int) { return value * factor; });
    }
  }

  // Scales each row by the power of two that puts its largest probability so far between 2^14 and 2^15.
  FMHA_DEVICE void fit_to_fp16(Scores& probabilities, uint32_t lane, Corrections& corrections) {
    constexpr int kPeakExponent = 14;
    constexpr float kLeastPeak = 0x1p-50f;  // no value makes up for a smaller probability
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float old_scale = output_scales_[row] * corrections.factor[row];
      float peak = isa::max(old_scale * power_of_two(kPeakExponent), kLeastPeak);
      FMHA_UNROLL
      for (int column = 0; column < Scores::kColumns; ++column) {
        peak = isa::max(peak, FMHA_MATH(fabsf)(probabilities.get(row, column)));
      }
      peak = A::across_row(peak, lane, [](float a, float b) { return isa::max(a, b); });
      const int shift = kPeakExponent - (int(bit_cast<uint32_t>(peak) >> 23) - 127);
      const float gain = power_of_two(shift), scale = power_of_two(-shift);
      update_row(probabilities, row, [&](float probability, int) { return probability * gain; });
      corrections.factor[row] = old_scale * gain;
      corrections.needed |= scale != output_scales_[row];
      output_scales_[row] = scale;
    }
  }

  SoftmaxState rows_[kRows];
  float output_scales_[kRows];
};

}  // namespace fmha
