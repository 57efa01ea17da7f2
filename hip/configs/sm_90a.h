// What Hopper runs before the kernels of sm_80.h. A request gets the first that covers it.
#pragma once

#include "configs/config.h"

namespace fmha {

template <class Tile>
class WarpSpecialized;

// 128 rows x 128 or 64 keys.
template <int kD, int kDv = kD>
struct Sm90Wgmma : Config<kD, kDv> {
  template <class Tile>
  using MainLoop = WarpSpecialized<Tile>;
  static constexpr Target kArchitecture = Target::sm_90a;
  static constexpr bool kUsesWgmma = true;
  static constexpr int kLanes = 32;
  static constexpr int kWarpRows = 16,
                       kWarpsAlongRows = 8;  // two warpgroups, of the 64 rows that wgmma takes
  static constexpr int kProducerWarps = 4;   // setmaxnreg acts on whole warpgroups
  // With 128 keys at D = 256, two stages would not fit in shared memory.
  static constexpr int kKeys = kD > 128 ? 64 : 128, kStepKeys = kKeys;
  static constexpr int kStripPackets = 4;         // the 64-byte swizzle
  static constexpr int kBlocksPerSm = 1;          // its 384 threads share out all the registers
  static constexpr bool kQueriesInShared = true;  // wgmma reads them there
  static constexpr uint32_t kMinRows = 65;        // fewer would leave a warpgroup idle
  static constexpr unsigned kFeatures = kSoftCap;
};

FMHA_16_BIT_KERNELS(sm90a_wgmma_d64, Sm90Wgmma<64>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d128, Sm90Wgmma<128>);
FMHA_16_BIT_KERNELS(sm90a_wgmma_d256, Sm90Wgmma<256>);

}  // namespace fmha
