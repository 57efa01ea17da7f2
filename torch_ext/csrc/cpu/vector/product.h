// The register-blocked matrix product behind both panels.
#pragma once

// Row i of the result is the sum over `depth` steps of a[i, step] times row `step` of b.
// The elements of a are broadcast, so its layout is free and neither K nor V is ever transposed.
template <int kScalars, int kVectors>
struct Product {
  Floats sums[kScalars][kVectors];

  template <int kScalarStride, int kStepStride, int kVectorStride>
  FMHA_ALWAYS_INLINE void compute(const float* a, const float* b, int depth) {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
    }
    int step = 0;
    do {
      Floats vectors[kVectors];
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) vectors[j] = read(b + j * kLanes);
      FMHA_UNROLLED
      for (int i = 0; i < kScalars; ++i) {
        const Floats scalar = splat(a[i * kScalarStride]);
        FMHA_UNROLLED
        for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(scalar, vectors[j], sums[i][j]);
      }
      a += kStepStride;
      b += kVectorStride;
    } while (++step < depth);
  }
};
