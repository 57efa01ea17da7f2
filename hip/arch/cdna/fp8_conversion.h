// The instructions that dequantize AMD's own FP8 format.
#pragma once

#include "arch/bytes.h"
#include "arch/cdna/traits.h"

namespace fmha {

#if defined(FMHA_ISA_GFX950)
constexpr DType kNativeFp8 = Gfx950::kNativeFp8;
#else
constexpr DType kNativeFp8 = Gfx942::kNativeFp8;
#endif

// The lower or upper two bytes, times 2^kShift, which is -1, 0 or 1.
template <DType kType, int kShift, bool kUpper>
FMHA_DEVICE uint32_t dequantize_native_pair(uint32_t bytes) {
  constexpr float kScale = kShift < 0 ? 0.5f : kShift > 0 ? 2.0f : 1.0f;
#if defined(FMHA_ISA_GFX950)
  return isa::fp8_to_pair<kType, kUpper>(bytes, kScale);
#else
  const Words<2> floats = isa::fp8_to_floats<kUpper>(bytes);
  const float low = bit_cast<float>(floats.word[0]) * kScale, high = bit_cast<float>(floats.word[1]) * kScale;
  if constexpr (kType == DType::f16) return isa::pack_f16_toward_zero(low, high);
  return pair_halfwords(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high), true);
#endif
}

}  // namespace fmha
