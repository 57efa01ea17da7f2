// AMD's FP8 instructions. gfx942 reads a byte as E4M3 FNUZ, and gfx950 as E4M3 FN.
#pragma once

#include "isa/amd.h"

namespace fmha::isa {

FMHA_DEVICE float f16_to_float(uint16_t bits) { return bit_cast<_Float16>(bits); }

// v_cvt_pk_f32_fp8, of the upper or the lower two bytes.
template <bool kUpper>
FMHA_DEVICE Words<2> fp8_to_floats(uint32_t bytes) {
  return bit_cast<Words<2>>(__builtin_amdgcn_cvt_pk_f32_fp8(bytes, kUpper));
}

// v_cvt_pk_fp8_f32, into the upper or the lower two of `bytes`. It rounds to nearest even.
template <bool kUpper>
FMHA_DEVICE uint32_t floats_to_fp8(float low, float high, uint32_t bytes) {
  return __builtin_amdgcn_cvt_pk_fp8_f32(low, high, bytes, kUpper);
}

#if defined(FMHA_ISA_GFX950)

// v_cvt_scalef32_pk_f16_fp8 or _bf16_fp8. `scale` is a power of two.
template <DType kType, bool kUpper>
FMHA_DEVICE uint32_t fp8_to_pair(uint32_t bytes, float scale) {
  if constexpr (kType == DType::f16) {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, scale, kUpper));
  } else {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, scale, kUpper));
  }
}

// The zeros ask for E4M3 operands without scales. The result needs 20 wait states, but LLVM looks back only
// 19 (llvm-project PR 222040), so they follow at once.
FMHA_DEVICE F32x16 mfma_32x32x64_fp8(Words<8> a, Words<8> b, F32x16 c) {
  using Operand = Vector<int, 8>;
  F32x16 d = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(bit_cast<Operand>(a), bit_cast<Operand>(b), c, 0,
                                                             0, 0, 0, 0, 0);
  compute_by_here(d);
  idle<mfma_wait_states(16, kTarget)>();
  asm volatile("" : "+v"(d));
  return d;
}

#else

FMHA_DEVICE F32x16 mfma_32x32x16_fp8(Words<2> a, Words<2> b, F32x16 c) {
  return __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(bit_cast<long>(a), bit_cast<long>(b), c, 0, 0, 0);
}

#endif

}  // namespace fmha::isa
