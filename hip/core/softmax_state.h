// A row's running softmax, in base 2, and how it becomes the row's result.
#pragma once

#include "core/attn_mask.h"

namespace fmha {

// sum = the total of 2^(score - max) over the keys so far.
struct SoftmaxState {
  float max, sum;
};

// The maximum to subtract from scores. While a row has seen no key, -inf - -inf would give NaN.
FMHA_INLINE float safe_row_max(float max) { return max == -kInfinity ? 0.0f : max; }

struct RowResult {
  float normalizer;  // multiplies the weighted sum of V
  float lse;
};

// `sink` is the row's sink logit, or -inf. Call this once per row, after joining any splits.
FMHA_DEVICE RowResult finish_row(SoftmaxState state, float sink, bool has_additive_mask) {
  if (state.sum == 0.0f) return {0.0f, sink};
  float lse = state.max * kLn2 + FMHA_MATH(logf)(state.sum);
  if (has_additive_mask) lse = uncompressed_lse(lse);
  if (sink == -kInfinity) return {1.0f / state.sum, lse};
  const float larger_term = sink > lse ? sink : lse;
  return {1.0f / (state.sum + FMHA_MATH(exp2f)(sink * kLog2e - state.max)),
          larger_term + FMHA_MATH(logf)(1.0f + FMHA_MATH(expf)(-FMHA_MATH(fabsf)(sink - lse)))};
}

}  // namespace fmha
