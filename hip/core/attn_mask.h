// `attn_mask`: a bool or additive mask of the shape [B, Hq, Q, K], read in place.
#pragma once

#include "core/numeric.h"

namespace fmha {

// Masks often hold fp32's lowest value, which would overflow in base 2. So the part of a bias beyond this
// size counts a quarter. That keeps their order, and no score is large enough to matter beside them.
constexpr float kHugeBias = 0x1p126f;

FMHA_INLINE float compressed_bias(float bias) {
  const float moderate = clamped(bias, -kHugeBias, kHugeBias);
  return moderate + (bias - moderate) * 0.25f;
}

// The inverse, for the log-sum-exp of a row that has only such biases.
FMHA_INLINE float uncompressed_lse(float lse) {
  constexpr float kLargest = 0x1.fffffep127f;
  const float moderate = clamped(lse, -kHugeBias, kHugeBias);
  return lse - lse == 0.0f ? clamped(moderate + (lse - moderate) * 4, -kLargest, kLargest) : lse;
}

// A stride of 0 broadcasts.
struct AttnMaskView {
  const void* data;
  int64_t request_stride, head_stride, row_stride, key_stride;
  uint32_t most_rows, most_keys;  // of a request
  DType type;                     // if it is additive
  bool present, is_additive;

  FMHA_INLINE bool fits(uint32_t rows, uint32_t keys) const {
    return !present || (rows <= most_rows && keys <= most_keys);
  }

  template <class Address>
  FMHA_DEVICE Address row_at(int64_t request, int64_t head, int64_t token) const {
    return Address(data) + (request * request_stride + head * head_stride + token * row_stride);
  }

  // What to add to a key's score. -inf hides the key, whatever its score.
  template <class Address>
  FMHA_DEVICE float bias_at(Address row, int64_t key) const {
    const Address entry = row + key * key_stride;
    if (!is_additive) return load<uint8_t>(entry) ? 0.0f : -kInfinity;
    const uint32_t bits = type == DType::f32 ? load<uint32_t>(entry) : load<uint16_t>(entry);
    return compressed_bias(type == DType::f16 ? f16_to_float(bits)
                                              : bit_cast<float>(type == DType::f32 ? bits : bits << 16));
  }
};

}  // namespace fmha
