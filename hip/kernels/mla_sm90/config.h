// Hopper's kernels for many rows of absorbed MLA, or of head size 512. docs/internals/nvidia.md describes
// them.
#pragma once

#include "kernels/prefill_sm90/config.h"

namespace fmha {

template <class Traits>
class WideHeadWgmmaLoop;

// 64 rows x 64 keys. Two warpgroups have the same rows, and half of the output's channels each.
template <int kD, class Cache = Kv16Bit, unsigned kRequires = 0>
struct Sm90WideHeadConfig : Config<Sm90a, kD, 512, Cache> {
  static constexpr const char* kFamily = "mla_sm90";
  using QueryFormat = SameOr16Bit<Cache>;
  template <class Traits>
  using MainLoop = WideHeadWgmmaLoop<Traits>;
  template <class Traits>
  using Loader = ProducerLoader<Traits>;
  template <class Traits>
  using Mma = Wgmma<Traits>;
  static constexpr bool kUsesWgmma = true, kPlansCall = true;

  static constexpr unsigned kRequiredFeatures = kRequires;
  static constexpr unsigned kFeatures =
      kRequires | kAnySoftCap | kCustomMask | kChunks | kChunkEnds | kKeyLists;
  // Up to 16 rows go to a decode kernel, and up to 32 rows of MLA fit one block on mma.sync.
  static constexpr uint32_t kMinRows = kRequires & kValuesInsideKeys ? 33 : 17;

  static constexpr int kWarpM = 16, kWarpsM = 4, kWarpsD = 2, kProducerWarps = 4, kBlocksPerSm = 1;
  static constexpr int kBlockN = 64, kStepN = 64, kAtomVecs = 8;
  // Beside Q there is room for two tiles: two that are both K and V, or one of each.
  static constexpr int kStages = kRequires & kValuesInsideKeys ? 2 : 1;
  static constexpr int kOwnSmemBytes = Sm90a::kSmemBytesPerBlock;
};

template <class Cache = Kv16Bit>
using Sm90MlaConfig = Sm90WideHeadConfig<576, Cache, kValuesInsideKeys>;

}  // namespace fmha
