// The prefill kernels for long requests on gfx942 and gfx950. docs/internals/amd.md describes them.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
class PipelinedLoop;
template <class Traits>
class PipelinedLoader;

// 256 rows, or 128 at Dv = 256. `kLayout` is 0 or kVectorizedCache.
template <class Arch, int kD, int kDv = kD, class Cache = Kv16Bit, unsigned kLayout = 0>
struct CdnaPrefillConfig : Config<Arch, kD, kDv, Cache> {
  static constexpr const char* kFamily = "prefill_cdna";
  template <class Traits>
  using MainLoop = PipelinedLoop<Traits>;
  template <class Traits>
  using Loader = PipelinedLoader<Traits>;
  static constexpr bool kInterleavesMmas = true;
  static constexpr bool kWaitsForMfmas = false;  // the schedule puts other MFMAs before each use of a result

  static constexpr int kWarpM = 32, kStepN = 32;  // one 32x32 MFMA tile of scores
  static constexpr int kAtomVecs = 8;             // a key's 128 bytes are one cache line
  // Twice the rows share each load of K and V, where the output leaves room for two warps to a SIMD.
  static constexpr int kWarpsM = kDv > 128 ? 4 : 8;
  // Each tile costs a barrier and a look-up, so it has as many keys as two stages of LDS hold. But 128 keys
  // of a vectorized 16-bit cache would take too many registers on their way.
  static constexpr bool kHasLongTiles =
      Arch::kSmemBytesPerBlock >= 128 << 10 && (!kLayout || Cache::kIsQuantized);
  static constexpr int kBlockN = (kHasLongTiles ? 128 : 64) / (kD + kDv > 256 ? 2 : 1);
  static constexpr int kBlocksPerSm = 1;
  static constexpr uint32_t kMinRows =
      kLayout ? 17 : 65;  // fewer fit one block of PrefillConfig, if the cache is linear
  // At 192 and 128 no register is left for spans, a soft cap and ALiBi, and the entry for 256 takes such
  // calls.
  static constexpr unsigned kFeatures =
      kLayout | kChunks | (kD == kDv ? kKeySpans | kAnySoftCap | kAlibi : 0);
  static constexpr unsigned kRequiredFeatures = kLayout;
  static constexpr bool kTransposedV = kLayout & kVectorizedCache;
};

// With a soft cap or ALiBi among the MFMAs. The kernels above compute those in a branch, while no MFMA runs.
template <class Arch, int kD, unsigned kScoreMod>
struct CdnaScoreModConfig : CdnaPrefillConfig<Arch, kD> {
  static constexpr unsigned kFeatures = kScoreMod | kChunks | kKeySpans;
  static constexpr unsigned kRequiredFeatures = kScoreMod, kInlinedFeatures = kScoreMod;
};

}  // namespace fmha
