// Online softmax in registers, in base 2, with conditional rescaling as in FlashAttention 4.
//
// A row's probabilities are 2^(logit - row_max). The true maximum keeps creeping up, and to follow it would
// rescale the output in most steps. So `row_max` is raised only once the maximum is more than
// kRescaleThreshold above it.
#pragma once

#include "attention/warp.h"
#include "core/softmax_state.h"

namespace fmha {

template <class Traits>
class Softmax {
  using Mma = MmaOf<Traits>;
  using Scores = typename Mma::Scores;
  static constexpr int kRows = Scores::kRows;

 public:
  FMHA_DEVICE Softmax() {
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      rows_[row] = {-kInfinity, 0.0f};
      output_scales_[row] = 1.0f;
    }
  }

  // What brings the output so far to the rows' new maxima.
  struct Rescale {
    float factor[kRows];
    bool needed;

    FMHA_DEVICE void apply(typename Mma::Output& output) const {
      // Skipping changes no bit, since the factors are then 1.
      if (!FMHA_RARELY(isa::any(needed))) return;
      output.pin();
      FMHA_UNROLL
      for (int row = 0; row < kRows; ++row) output.template scale_row<Traits>(row, factor[row]);
      output.pin();
    }
  };

  // Turns a step's scores into probabilities. The logits are the scores times `scale`, which is positive.
  FMHA_DEVICE Rescale online_softmax(Scores& scores, uint32_t lane, float scale) {
    Rescale rescale{};
    Step step;
    bool all_keep = true;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      rescale.factor[row] = 1.0f;
      step.lane_max[row] = lane_max(scores, row);
      step.subtracted[row] = rows_[row].max;
      all_keep &= keeps_row_max(row, step.lane_max[row], scale);
    }
    if (FMHA_RARELY(isa::any(!all_keep))) rescale = raise_row_max(scores, step, lane, scale);
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      exponentiate(scores, row, [&](float score) { return exponent(score, scale, step.subtracted[row]); });
    }
    return rescale;
  }

  // The parts of `online_softmax`, for a main loop that spreads them among its MMAs.

  struct Step {
    float lane_max[kRows];    // of the scores
    float subtracted[kRows];  // from the logits
  };

  static FMHA_DEVICE float lane_max(const Scores& scores, int row) {
    float max = scores.get(row, 0);
    FMHA_UNROLL
    for (int column = 1; column < Scores::kColumns; ++column) max = isa::max(max, scores.get(row, column));
    return max;
  }

  static FMHA_DEVICE float max_across_row(float value, uint32_t lane) {
    return Mma::across_row(value, lane, [](float a, float b) { return isa::max(a, b); });
  }

  // The test for a rescale has three forms, because each main loop has other values at hand. If it passes in
  // every lane, each row subtracts its `row_max`. Otherwise call `raise_row_max`.

  // From a row's largest score.
  FMHA_DEVICE bool keeps_row_max(int row, float lane_max, float scale) const {
    return is_moderate(rows_[row].max) & !passes_threshold(row, isa::multiply_unfused(lane_max, scale));
  }

  // In one comparison, for a loop that keeps each row's limit in a register.
  FMHA_DEVICE float limit(int row) const {
    return is_moderate(rows_[row].max) ? rows_[row].max + Traits::kRescaleThreshold : quiet_nan();
  }
  static FMHA_DEVICE bool exceeds(float lane_max, float scale, float limit) {
    return !(isa::multiply_unfused(lane_max, scale) <= limit);
  }

  // From all rows' exponents. The margin covers the rounding of a moderate logit.
  FMHA_DEVICE bool keeps_every_row_max(const Scores& exponents) const {
    float largest = lane_max(exponents, 0);
    bool moderate = true;
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (row > 0) largest = isa::max(largest, lane_max(exponents, row));
      moderate &= is_moderate(rows_[row].max);
    }
    return moderate & (largest < Traits::kRescaleThreshold - 0x1p-8f);
  }

  // A row that keeps its maximum keeps all its bits, so they do not depend on the other rows of the warp.
  FMHA_DEVICE Rescale raise_row_max(Scores& scores, Step& step, uint32_t lane, float scale) {
    Rescale rescale{};
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SoftmaxState& state = rows_[row];
      const float max = isa::multiply_unfused(max_across_row(step.lane_max[row], lane), scale);
      // Beside a huge maximum the threshold could be rounded up to twice its size, so there is none.
      const bool rises = is_moderate(state.max) ? passes_threshold(row, max) : max > state.max;
      rescale.needed |= rises;
      rescale.factor[row] = rises ? isa::exp2(state.max - max) : 1.0f;
      state = {rises ? max : state.max, isa::multiply_unfused(state.sum, rescale.factor[row])};
      step.subtracted[row] = is_moderate(state.max) ? state.max : 0.0f;
      subtract_huge_max(scores, row, scale);
    }
    return rescale;
  }

  static FMHA_DEVICE float exponent(float score, float scale, float subtracted) {
    return FMHA_MATH(fmaf)(score, scale, -subtracted);
  }

  // Replaces each value of a row by 2^`exponent_of(value)`, and adds those to the row's sum.
  template <class ExponentOf>
  FMHA_DEVICE void exponentiate(Scores& values, int row, ExponentOf exponent_of) {
    float sum = -0.0f;  // adding to this zero takes no instruction
    update_row(values, row, [&](float value, int) {
      const float probability = isa::exp2(exponent_of(value));
      sum += probability;
      return probability;
    });
    add_to_sum(row, sum);
  }

  FMHA_DEVICE float row_max(int row) const { return rows_[row].max; }
  FMHA_DEVICE void add_to_sum(int row, float probabilities) { rows_[row].sum += probabilities; }

  // For a warp that multiplies another's probabilities: it takes over that one's state after each step.
  FMHA_DEVICE SoftmaxState state(int row) const { return rows_[row]; }
  FMHA_DEVICE void follow(int row, SoftmaxState state, Rescale& rescale) {
    const bool rises = state.max != rows_[row].max;
    rescale.needed |= rises;
    rescale.factor[row] = rises ? isa::exp2(rows_[row].max - state.max) : 1.0f;
    rows_[row] = state;
  }

  // As if every logit so far had been larger by `constant`.
  FMHA_DEVICE void add_to_logits(float constant) {
    FMHA_UNROLL
    for (SoftmaxState& row : rows_) row.max += constant;
  }

  // Makes every row's result NaN.
  FMHA_DEVICE void poison() {
    FMHA_UNROLL
    for (SoftmaxState& row : rows_) row.sum = quiet_nan();
  }

  // V's descales for each slot go into the probabilities, since V times its descale need not fit 16 bits.
  // `descales` are as `scale_by_key` takes them.
  template <class Descales>
  FMHA_DEVICE void apply_v_descales(Scores& probabilities, const PrefillParams& params, Descales descales,
                                    uint32_t lane, Rescale& rescale) {
    // In fp16 this keeps more bits of small probabilities. Under `batch_invariant`, descales of 1 must round
    // as none do.
    const bool is_forced = Traits::kInlinesSlotDescales ||
                           (kScalesOutput && Traits::kTakesBatchInvariant && params.batch_invariant);
    if (!Traits::kTakesSlotDescales || !(params.cache.v_descale.per_slot | is_forced)) return;
    // Rounding to bf16 in software can lose any other NaN.
    if constexpr (std::is_same_v<Descales, float>) descales = descales == descales ? descales : quiet_nan();
    scale_by_key<Traits>(probabilities, descales, lane);
    if constexpr (kScalesOutput) fit_to_fp16(probabilities, lane, rescale);
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row)
      update_row(probabilities, row, [](float p, int) { return pinned(p); });
  }

  // What 1 in a row's accumulated output stands for.
  FMHA_DEVICE float output_scale(int row) const { return kScalesOutput ? output_scales_[row] : 1.0f; }

  // Each lane has summed only its own columns so far.
  FMHA_DEVICE SoftmaxState total(int row, uint32_t lane) const {
    return {rows_[row].max, Mma::across_row(rows_[row].sum, lane, [](float a, float b) { return a + b; })};
  }

  FMHA_DEVICE void set_total_sum(int row, uint32_t lane, float sum) {
    rows_[row].sum = Mma::lane_in_row(lane) == 0 ? sum : 0.0f;
  }

 private:
  static constexpr bool kScalesOutput = Traits::kTakesSlotDescales && Traits::kType == DType::f16;
  static_assert(Traits::kRescaleThreshold >= 0 && Traits::kRescaleThreshold <= 15, "P must fit fp16");

  FMHA_DEVICE bool passes_threshold(int row, float logit) const {
    return logit > rows_[row].max + Traits::kRescaleThreshold;
  }

  // A maximum is a rounded product, and `exponent` subtracts it from an exact one. Below this size they
  // differ by at most 2^-13; for a huge score they would differ by enough to overflow exp2.
  static FMHA_DEVICE bool is_moderate(float max) { return FMHA_MATH(fabsf)(max) < 4096.0f; }

  FMHA_DEVICE void subtract_huge_max(Scores& scores, int row, float scale) const {
    const float max = safe_row_max(rows_[row].max);
    if (!FMHA_RARELY(isa::any(!is_moderate(max)))) return;
    const float inverse = isa::reciprocal(scale);
    update_row(scores, row, [&](float score, int) {
      return is_moderate(max) ? score : (isa::multiply_unfused(score, scale) - max) * inverse;
    });
  }

  // Scales each row by the power of two that puts its largest probability so far between 2^14 and 2^15.
  FMHA_DEVICE void fit_to_fp16(Scores& probabilities, uint32_t lane, Rescale& rescale) {
    constexpr int kPeakExponent = 14;
    constexpr float kLeastPeak = 0x1p-50f;  // no value makes up for a smaller probability
    FMHA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float old_scale = output_scales_[row] * rescale.factor[row];
      float peak = isa::max(old_scale * power_of_two(kPeakExponent), kLeastPeak);
      FMHA_UNROLL
      for (int column = 0; column < Scores::kColumns; ++column) {
        peak = isa::max(peak, FMHA_MATH(fabsf)(probabilities.get(row, column)));
      }
      peak = max_across_row(peak, lane);
      const int shift = kPeakExponent - (int(bit_cast<uint32_t>(peak) >> 23) - 127);
      const float gain = power_of_two(shift), scale = power_of_two(-shift);
      update_row(probabilities, row, [&](float probability, int) { return probability * gain; });
      rescale.factor[row] = old_scale * gain;
      rescale.needed |= scale != output_scales_[row];
      output_scales_[row] = scale;
    }
  }

  SoftmaxState rows_[kRows];
  float output_scales_[kRows];
};

}  // namespace fmha
