// The register-blocked GEMM micro-kernel behind Q.K and P.V, in both panels.
#pragma once

// After one large product, each further one is rounded at that product's last place, and the error bound of
// fp32 q notices a few dozen such roundings. So after this many, its sums move to a total in memory.
constexpr int kProductsPerCarry = 16;

// Compensated summation: `sum` goes on from what the total's rounding has dropped.
FMHA_ALWAYS_INLINE void carry(Floats& sum, float* total) {
  const Floats before = read(total), after = before + sum, dropped = (before - after) + sum;
  write(total, after);
  sum = after - after == 0.0f ? dropped : Floats{};  // an infinite total must not become NaN
}

// A sum of outer products. One side's elements are broadcast, so its layout is free, and neither K nor V
// is ever transposed. `Words` says what 32 bits of an operand hold, and multiplies them.
template <class Words, int kScalars, int kVectors>
struct MicroKernel {
  Floats sums[kScalars][kVectors];

  FMHA_ALWAYS_INLINE MicroKernel() {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
    }
  }

  template <int kStride>
  FMHA_ALWAYS_INLINE void read_from(const float* source) {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) sums[i][j] = read(source + i * kStride + j * kLanes);
    }
  }

  template <int kStride>
  FMHA_ALWAYS_INLINE void write_to(float* destination) const {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) write(destination + i * kStride + j * kLanes, sums[i][j]);
    }
  }

  template <int kStride>
  FMHA_ALWAYS_INLINE void carry_to(float* totals) {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) carry(sums[i][j], totals + i * kStride + j * kLanes);
    }
  }

  template <int kScalarStride>
  FMHA_ALWAYS_INLINE void add(const float* scalars, const Floats (&vectors)[kVectors]) {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      const Floats scalar = Words::broadcast(scalars + i * kScalarStride);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j)
        sums[i][j] = in_register(Words::add_product(scalar, vectors[j], sums[i][j]));
    }
  }
};
