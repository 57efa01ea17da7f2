// Rounds pairs of floats to 16 bits. gfx942 has no instruction that does so for bf16.
#pragma once

#include "arch/bytes.h"

namespace fmha {

template <DType kType>
constexpr bool kRoundsInSoftware = kType == DType::bf16 && isa::kTarget == Target::gfx942;

// To nearest even.
template <DType kType>
FMHA_DEVICE uint32_t round_results(float low, float high) {
  if constexpr (kRoundsInSoftware<kType>) {
    const auto rounded = [](float value) {
      const uint32_t bits = bit_cast<uint32_t>(value == value ? value : quiet_nan());
      return bits + 0x7FFF + (bits >> 16 & 1);
    };
    return pair_halfwords(rounded(low), rounded(high), true);
  } else if constexpr (isa::kTarget == Target::gfx942) {
    // Or ROCm 7.2 would fuse the products into v_fma_mixlo and v_fma_mixhi, with no wait state between them.
    return isa::pack<kType>(pinned(low), pinned(high));
  } else {
    return isa::pack<kType>(low, high);
  }
}

// In software, ties go away from zero, and a NaN's payload may carry out of it: the row's sum stays NaN.
template <DType kType>
FMHA_DEVICE uint32_t round_probabilities(float low, float high) {
  if constexpr (kRoundsInSoftware<kType>) {
    return pair_halfwords(bit_cast<uint32_t>(low) + 0x8000, bit_cast<uint32_t>(high) + 0x8000, true);
  } else {
    return isa::pack<kType>(low, high);
  }
}

}  // namespace fmha
