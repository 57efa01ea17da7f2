// exp2 and tanh, to a few units in fp32's last place. Both pass NaN on.
#pragma once

// The highest power comes first. The coefficients in this file are minimax fits of the relative error.
template <int kCount>
FMHA_ALWAYS_INLINE Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
  Floats sum = splat(coefficients[0]);
  FMHA_UNROLLED
  for (int i = 1; i < kCount; ++i) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

FMHA_ALWAYS_INLINE Floats magnitude(Floats x) { return Floats(Uints(x) & 0x7FFFFFFF); }

// For x <= 0. Exactly 1 at 0, and exactly 0 from -127 down. Each step is taken for all the vectors in turn,
// since one vector's chain is longer than a processor looks ahead.
template <int kCount>
FMHA_ALWAYS_INLINE void exp2_each(Floats (&x)[kCount]) {
  constexpr int kTerms = 6;
  constexpr float kOnHalfUnit[kTerms] = {0.00132647423f, 0.00967151798f, 0.0555073376f,
                                         0.24022242f,    0.693146978f,   1.0f};
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  Floats rounded[kCount], sum[kCount];
  FMHA_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    x[i] = max_or_second(splat(-127.0f), x[i]);
    rounded[i] = x[i] + kRounder;
    x[i] -= rounded[i] - kRounder;
    sum[i] = splat(kOnHalfUnit[0]);
  }
  FMHA_UNROLLED
  for (int power = 1; power < kTerms; ++power) {
    FMHA_UNROLLED
    for (int i = 0; i < kCount; ++i)
      sum[i] = in_register(multiply_add(sum[i], x[i], splat(kOnHalfUnit[power])));
  }
  FMHA_UNROLLED
  for (int i = 0; i < kCount; ++i) x[i] = sum[i] * Floats(Uints(rounded[i]) << 23);
}

FMHA_ALWAYS_INLINE Floats exp2(Floats x) {
  Floats one[] = {x};
  exp2_each(one);
  return one[0];
}

// The quotient of exponentials cancels near 0, so a polynomial takes over there.
FMHA_ALWAYS_INLINE Floats tanh(Floats x) {
  constexpr float kInSquareNearZero[] = {-0.00570493347f, 0.0206390414f, -0.0537397017f,
                                         0.13331442f,     -0.333332819f, 1.0f};
  const Floats decay = exp2(magnitude(x) * (-2 * kLog2e));
  const Floats far = Floats(Uints((1.0f - decay) / (1.0f + decay)) | (Uints(x) & 0x80000000));
  return magnitude(x) < 0.625f ? x * polynomial(x * x, kInSquareNearZero) : far;
}

// core's `safe_row_max`, lane by lane.
FMHA_ALWAYS_INLINE Floats safe_row_maxima(Floats max) { return max == -kInfinity ? Floats{} : max; }

// Takes natural scores and returns base-2 ones.
FMHA_ALWAYS_INLINE Floats soft_capped(Floats scores, float cap) { return tanh(scores / cap) * cap * kLog2e; }
