// Packets of q or of a cache, on their way to the tile's element type.
#pragma once

#include "arch/arch.h"

namespace fmha {

// An FP8 packet fills the first two words.
FMHA_DEVICE Words<4> load_packet(GlobalAddress address, DType stored) {
  if (!is_fp8(stored)) return load<Words<4>>(address);
  const auto bytes = load<Words<2>>(address);
  return {bytes.word[0], bytes.word[1], 0, 0};
}

// Exact: both 16-bit types hold every FP8 value.
template <class Tile>
FMHA_DEVICE Words<4> widen_packet(Words<4> packet, DType stored) {
  if (!is_fp8(stored)) return packet;
  Words<4> wide;
  FMHA_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = packet.word[i / 2] >> i % 2 * 16;
    const float low = widen_fp8(pair & 0xFF, stored), high = widen_fp8(pair >> 8 & 0xFF, stored);
    // With nothing to round, bf16 is the upper half of fp32.
    const uint32_t upper_halves = bit_cast<uint32_t>(high) | bit_cast<uint32_t>(low) >> 16;
    wide.word[i] = Tile::kType == DType::bf16 ? upper_halves : Arch<Tile>::pack(low, high);
  }
  return wide;
}

}  // namespace fmha
