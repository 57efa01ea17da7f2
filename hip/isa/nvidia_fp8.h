// NVIDIA's FP8 instructions, which read a byte as E4M3 FN, and the fp16 ones that serve FP8 conversion.
#pragma once

#include "isa/nvidia.h"

namespace fmha::isa {

FMHA_DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FMHA_DEVICE float f16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if __CUDA_ARCH__ >= 890
#define FMHA_ISA_CONVERTS_FP8

FMHA_DEVICE uint32_t fp8_to_f16_pair(uint16_t bytes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// Rounds to nearest even.
FMHA_DEVICE uint16_t floats_to_fp8(float low, float high) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}

// On Hopper and the larger Blackwells this is no instruction: ptxas widens the operands to fp16.
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
#define FMHA_ISA_FP8_MMA_SYNC

FMHA_DEVICE void mma_16x8x32_fp8(Words<4> a, Words<2> b, float (&c)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]));
}

#endif
#endif

}  // namespace fmha::isa
