// Small operations on a lane's registers, most of which move bytes and halfwords.
#pragma once

#include "isa/isa.h"

namespace fmha {

// Returns `value`, computed here and now. The compiler would otherwise put it off, and hold its operands.
FMHA_DEVICE float pinned(float value) { return bit_cast<float>(isa::opaque(bit_cast<int>(value))); }

// Bytes 0 to 3 are those of `low`, and 4 to 7 those of `high`.
template <int k0, int k1, int k2, int k3>
FMHA_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  constexpr int kBits = isa::kSelectorBits;
  return isa::permute_bytes(high, low, k0 | k1 << kBits | k2 << 2 * kBits | k3 << 3 * kBits);
}

// The lower or the upper halfwords of two words, as a pair.
FMHA_DEVICE uint32_t pair_halfwords(uint32_t first, uint32_t second, bool upper) {
  return upper ? pick_bytes<2, 3, 6, 7>(first, second) : pick_bytes<0, 1, 4, 5>(first, second);
}

// The lower or the upper two bytes of two words, alternately.
FMHA_DEVICE uint32_t interleave_bytes(uint32_t first, uint32_t second, bool upper) {
  return upper ? pick_bytes<2, 6, 3, 7>(first, second) : pick_bytes<0, 4, 1, 5>(first, second);
}

FMHA_DEVICE Words<4> masked(Words<4> words, Words<4> mask) {
  FMHA_UNROLL
  for (int i = 0; i < 4; ++i) words.word[i] &= mask.word[i];
  return words;
}

}  // namespace fmha
