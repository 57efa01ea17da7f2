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

// For x <= 0. Exactly 1 at 0, and exactly 0 from -127 down.
FMHA_ALWAYS_INLINE Floats exp2(Floats x) {
  constexpr float kOnHalfUnit[] = {0.00132647423f, 0.00967151798f, 0.0555073376f,
                                   0.24022242f,    0.693146978f,   1.0f};
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = max_or_second(splat(-127.0f), x);
  const Floats rounded = x + kRounder;
  return polynomial(x - (rounded - kRounder), kOnHalfUnit) * Floats(Uints(rounded) << 23);
}

// The quotient of exponentials cancels near 0, so a polynomial takes over there.
FMHA_ALWAYS_INLINE Floats tanh(Floats x) {
  constexpr float kInSquareNearZero[] = {-0.00570493347f, 0.0206390414f, -0.0537397017f,
                                         0.13331442f,     -0.333332819f, 1.0f};
  const Floats decay = exp2(magnitude(x) * (-2 * kLog2e));
  const Floats far = Floats(Uints((1.0f - decay) / (1.0f + decay)) | (Uints(x) & 0x80000000));
  return magnitude(x) < 0.625f ? x * polynomial(x * x, kInSquareNearZero) : far;
}

// core's `exponent_origin`, lane by lane.
FMHA_ALWAYS_INLINE Floats exponent_origins(Floats max) { return max == -kInfinity ? Floats{} : max; }

// Takes natural scores and returns base-2 ones.
FMHA_ALWAYS_INLINE Floats soft_capped(Floats scores, float cap) { return tanh(scores / cap) * cap * kLog2e; }
