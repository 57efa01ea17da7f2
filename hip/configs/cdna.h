// The tile shapes that gfx942 and gfx950 share.
#pragma once

#include "configs/config.h"

namespace fmha {

// 128 rows x 32 keys.
template <Target kTarget, int kD, int kDv = kD>
struct CdnaSmall : Config<kD, kDv> {
  static constexpr Target kArchitecture = kTarget;
  static constexpr int kLanes = 64;
  static constexpr int kWarpRows = 32, kStepKeys = 32;  // one 32x32 MFMA tile of scores
  static constexpr int kKeys = 32;                      // at D = 256, two stages of these fill 64 KiB of LDS
  static constexpr int kStripPackets = 8;               // a key's 128 bytes are one cache line
  // At Dv = 256 the output alone takes 128 registers, so a second block's warps do not fit.
  static constexpr int kBlocksPerSm = kDv > 128 ? 1 : 2;
};

// 256 rows x 64 keys. At Dv = 256 its two warps to a SIMD would spill.
template <Target kTarget, int kD, int kDv = kD>
struct CdnaLarge : CdnaSmall<kTarget, kD, kDv> {
  static constexpr int kWarpsAlongRows = 8;  // twice the rows share each load of K and V
  static constexpr int kKeys = 64;           // one pass of the 512 threads, and half the barriers
  static constexpr int kBlocksPerSm = 1;     // which is already two warps to a SIMD
  static constexpr uint32_t kMinRows = 129;  // fewer fit one small tile
};

}  // namespace fmha
