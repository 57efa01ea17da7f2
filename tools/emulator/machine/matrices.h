// Dense operands, gathered from a warp's registers, and their product.
#pragma once

#include <vector>

#include "core/numeric.h"
#include "machine/settings.h"

namespace emulator {

inline const std::vector<float> kF16Values = [] {
  std::vector<float> values(1 << 16);
  for (uint32_t bits = 0; bits < values.size(); ++bits) values[bits] = fmha::to_float(bits, fmha::DType::f16);
  return values;
}();

inline float element(fmha::DType type, const uint32_t* words, int index) {
  const uint32_t bits = words[index / 2] >> index % 2 * 16 & 0xFFFF;
  return type == fmha::DType::f16 ? kF16Values[bits] : fmha::bit_cast<float>(bits << 16);
}

template <int kRows, int kColumns, int kDepth>
struct Matrices {
  float a[kRows][kDepth], b[kDepth][kColumns], product[kRows][kColumns];

  void multiply() {
    using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
    for (int column = 0; column < kColumns; column += 8) {
      for (int first_row = 0; first_row < kRows; first_row += 8) {
        Eight sums[8] = {};
        for (int k = 0; k < kDepth; ++k) {
          const Eight factors = *reinterpret_cast<const Eight*>(&b[k][column]);
          for (int i = 0; i < 8; ++i) sums[i] += a[first_row + i][k] * factors;
        }
        for (int i = 0; i < 8; ++i) *reinterpret_cast<Eight*>(&product[first_row + i][column]) = sums[i];
      }
    }
    counts.multiply_adds += kRows * kColumns * kDepth;
  }
};

// NVIDIA's maps of A and of the result, which mma.sync and wgmma share.
inline void set_mma_a(float (&a)[16][16], int lane, fmha::DType type, const uint32_t* words) {
  for (int e = 0; e < 8; ++e)
    a[lane / 4 + e / 2 % 2 * 8][e / 4 * 8 + lane % 4 * 2 + e % 2] = element(type, words, e);
}

template <int kColumns>
float mma_result(const float (&product)[16][kColumns], int lane, int g) {
  return product[lane / 4 + g / 2 % 2 * 8][g / 4 * 8 + lane % 4 * 2 + g % 2];
}

}  // namespace emulator
