// The prefill kernels for long requests on Hopper. docs/internals/nvidia.md describes them.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
class WarpSpecializedLoop;
template <class Traits>
class ProducerLoader;
template <class Traits>
struct Wgmma;

// 128 rows x 128 or 64 keys.
template <int kD, int kDv = kD, class Cache = Kv16Bit>
struct Sm90PrefillConfig : Config<Sm90a, kD, kDv, Cache> {
  static constexpr const char* kFamily = "prefill_sm90";
  using QueryFormat = SameOr16Bit<Cache>;
  template <class Traits>
  using MainLoop = WarpSpecializedLoop<Traits>;
  template <class Traits>
  using Loader = ProducerLoader<Traits>;
  template <class Traits>
  using Mma = Wgmma<Traits>;
  static constexpr bool kUsesWgmma = true;

  static constexpr int kWarpM = 16, kWarpsM = 8;  // two warpgroups, of the 64 rows that wgmma takes
  static constexpr int kProducerWarps = 4;        // setmaxnreg acts on whole warpgroups
  // With 128 keys at D = 256, two stages would not fit in shared memory.
  static constexpr int kBlockN = kDv > 128 ? 64 : 128, kStepN = kBlockN;
  static constexpr int kAtomVecs = 8;  // a key's 128 bytes are one cache line, and one row of the swizzle
  static constexpr int kStages = 2;    // of K
  // V is loaded with its K, but multiplied a tile later. So it has one more, where that fits.
  static constexpr int kStagesV = kD == kDv ? 3 : 2;
  static constexpr int kStagesQ = kD > 128 ? 1 : 2;  // the next item's Q is loaded ahead, where it fits
  static constexpr int kTilesBytes = 2 * (kBlockN * (kStages * kD + kStagesV * kDv) + kStagesQ * 128 * kD);
  static constexpr int kOwnSmemBytes = kTilesBytes + 512;  // and a work item, and the mbarriers
  static constexpr int kBlocksPerSm = 1;                   // its 384 threads share out all the registers
  static constexpr bool kPersistent = true;  // since no other block could hide the start and end of an item
  static constexpr uint32_t kMinRows = 65;   // fewer would leave a warpgroup idle
  static constexpr unsigned kFeatures = kAnySoftCap | kChunks | kKeySpans;
};

}  // namespace fmha
