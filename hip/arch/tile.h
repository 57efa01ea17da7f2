// A kernel's config as its device code sees it, with the swizzle of K and V in shared memory.
#pragma once

#include "arch/tile_shape.h"
#include "isa/isa.h"

namespace fmha {

using isa::GlobalAddress;
using isa::SharedAddress;

template <class Config>
struct Tile : TileShape<Config> {
  using Shape = TileShape<Config>;

  // Each key permutes its packets, so that the lanes of an operand read fall on different banks.
  // The pattern repeats every 16 keys.
  static FMHA_DEVICE int swizzle(uint32_t key) {
    if constexpr (isa::kTarget == Target::gfx942) return key % 8;
    // With 64 banks two keys span them; keys 2 apart must also differ in the half that V reads take.
    if constexpr (isa::kTarget == Target::gfx950) return (key & 2) << 1 | (key >> 2 & 3);
    return key / 2 % 4;  // which is also wgmma's 64-byte swizzle
  }

  static FMHA_DEVICE int offset(uint32_t key, uint32_t packet) {
    return packet / Shape::kStripPackets * Shape::kStripBytes + key * Shape::kKeyBytes +
           (packet % Shape::kStripPackets ^ swizzle(key)) * kPacketBytes;
  }
};

}  // namespace fmha
