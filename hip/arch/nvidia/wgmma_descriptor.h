// How wgmma is told of an operand in shared memory: atoms of 128-byte rows under the 128-byte swizzle.
#pragma once

#include "core/basics.h"

namespace fmha {

constexpr int kWgmmaRowBytes = 128;

// `atom_bytes` matters only for V, whose operand spans atoms; those of Q and K lie within one.
FMHA_INLINE constexpr uint64_t wgmma_descriptor(uint32_t shared_offset, uint32_t atom_bytes = 16) {
  constexpr uint64_t kEightRowsBytes = 8 * kWgmmaRowBytes, kSwizzle128 = 1;
  return shared_offset % (1 << 18) / 16 | uint64_t{atom_bytes / 16} << 16 | kEightRowsBytes / 16 << 32 |
         kSwizzle128 << 62;
}

// The descriptor of the operand that starts `bytes` further on.
FMHA_INLINE constexpr uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32 << 32 | (uint32_t(descriptor) + bytes / 16);
}

}  // namespace fmha
