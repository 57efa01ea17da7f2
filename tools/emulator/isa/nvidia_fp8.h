// Stands in for hip/isa/nvidia_fp8.h. The emulated sm_80 converts FP8 in software, as an A100 does.
#pragma once

#include "isa/fp8.h"
#include "isa/nvidia.h"

namespace fmha::isa {

[[gnu::noinline]] inline uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
  return pack<DType::f16>(f16_to_float(a) * f16_to_float(b), f16_to_float(a >> 16) * f16_to_float(b >> 16));
}

#if defined(FMHA_ISA_SM90A)
#define FMHA_ISA_CONVERTS_FP8

inline uint32_t fp8_to_f16_pair(uint16_t bytes) {
  return pack<DType::f16>(fp8_value(bytes, 0), fp8_value(bytes, 1));
}

#endif

}  // namespace fmha::isa
