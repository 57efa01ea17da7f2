// The register-blocked GEMM micro-kernel behind Q.K and P.V, in both panels.
#pragma once

#include "cpu/vector/formats.h"

// A sum of outer products. One side's elements are broadcast, so its layout is free, and neither K nor V
// is ever transposed.
template <int kScalars, int kVectors>
struct MicroKernel {
  Floats sums[kScalars][kVectors];

  FMHA_ALWAYS_INLINE MicroKernel() {
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats{};
    }
  }

  template <int kScalarStride, DType kType = DType::f32>
  FMHA_ALWAYS_INLINE void add(const float* scalars, const void* row) {
    Floats vectors[kVectors];
    FMHA_UNROLLED
    for (int j = 0; j < kVectors; ++j)
      vectors[j] = read_as_floats<kType>(static_cast<const char*>(row) + j * kLanes * element_size(kType));
    FMHA_UNROLLED
    for (int i = 0; i < kScalars; ++i) {
      const Floats scalar = splat(scalars[i * kScalarStride]);
      FMHA_UNROLLED
      for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(scalar, vectors[j], sums[i][j]);
    }
  }
};
