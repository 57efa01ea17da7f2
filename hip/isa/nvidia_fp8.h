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

#endif

}  // namespace fmha::isa
