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
  if (is_fp8(type)) return fmha::to_float(words[index / 4] >> index % 4 * 8 & 0xFF, type);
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
template <int kDepth>
void set_mma_a(float (&a)[16][kDepth], int lane, fmha::DType type, const uint32_t* words) {
  constexpr int kPerWord = kDepth / 8;
  for (int e = 0; e < 4 * kPerWord; ++e) {
    const int word = e / kPerWord;
    a[lane / 4 + word % 2 * 8][(word / 2 * 4 + lane % 4) * kPerWord + e % kPerWord] = element(type, words, e);
  }
}

// Ada's and Hopper's FP8 sums keep 13 mantissa bits, and drop the rest (SageAttention2, arXiv 2411.10958).
inline float as_fp8_sum(float sum) { return fmha::bit_cast<float>(fmha::bit_cast<uint32_t>(sum) & ~0x3FFu); }

template <int kColumns>
float mma_result(const float (&product)[16][kColumns], int lane, int g) {
  return product[lane / 4 + g / 2 % 2 * 8][g / 4 * 8 + lane % 4 * 2 + g % 2];
}

}  // namespace emulator
