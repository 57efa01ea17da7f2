// Stands in for hip/isa/nvidia_fp8.h. The emulated sm_80 stands for its whole family, so that all of
// that family's code runs: it converts FP8 in software as an A100 does, and has Ada's FP8 mma.sync.
#pragma once

#include "isa/fp8.h"
#include "isa/nvidia.h"

namespace fmha::isa {

[[gnu::noinline]] inline uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  return pack<DType::f16>(f16_to_float(a) * f16_to_float(b), f16_to_float(a >> 16) * f16_to_float(b >> 16));
}

inline uint16_t floats_to_fp8(float low, float high) { return fp8_byte(low) | fp8_byte(high) << 8; }

#if defined(FMHA_ISA_SM90A)
#define FMHA_ISA_CONVERTS_FP8

inline uint32_t fp8_to_f16_pair(uint16_t bytes) {
  return pack<DType::f16>(fp8_value(bytes, 0), fp8_value(bytes, 1));
}

#else
#define FMHA_ISA_FP8_MMA_SYNC

inline void mma_16x8x32_fp8(Words<4> a, Words<2> b, float (&c)[4], Site site = Site::here()) {
  emulator::Mma operands{{DType::e4m3fn, 32, a.word, b.word, c}};
  emulator::collective(operands, site);
}

#endif

}  // namespace fmha::isa
