// The sizes that follow from a kernel's config, and its layout of shared memory. The host reads these too.
#pragma once

#include "arch/features.h"
#include "arch/targets.h"
#include "core/visibility.h"

namespace fmha {

// A vector is what one access moves: 16 bytes, or eight 16-bit elements.
constexpr int kVecElems = 8;
constexpr int kVecBytes = 16;

template <class Config>
struct KernelShape : Config {
  using Arch = typename Config::Arch;

  static constexpr int kWarpSize = Arch::kWarpSize;
  static constexpr int kMmaWarps = Config::kWarpsM * Config::kWarpsN * Config::kWarpsD;
  static constexpr int kThreads = kWarpSize * (kMmaWarps + Config::kProducerWarps);
  static constexpr int kLoaderThreads =
      kWarpSize * (Config::kProducerWarps ? Config::kProducerWarps : kMmaWarps);
  static constexpr int kBlockM = Config::kWarpsM * Config::kWarpM;

  // In shared memory, K and V are each cut by channel into swizzle atoms of [key][kAtomVecs]. Loader threads
  // fill an atom in address order, which gfx950's asynchronous copies need, and which has no bank conflicts.
  static constexpr int kAtomRowBytes = Config::kAtomVecs * kVecBytes;
  static constexpr int kAtomBytes = Config::kBlockN * kAtomRowBytes;
  static constexpr int kAtomChannels = kAtomRowBytes / element_size(Config::kType);
  static constexpr int kAtomsK = Config::kHeadDim / kAtomChannels;
  static constexpr int kAtomsV = Config::kHeadDimV / kAtomChannels;
  static_assert(Config::kHeadDim % kAtomChannels == 0 && Config::kHeadDimV % kAtomChannels == 0);

  // Unless the config has a layout of its own, shared memory holds [stage][K, V], and then Q.
  static constexpr int kSmemOffsetV = kAtomsK * kAtomBytes;
  static constexpr int kStageBytes = kSmemOffsetV + kAtomsV * kAtomBytes;
  static constexpr int kSmemOffsetQ = Config::kStages * kStageBytes;
  static constexpr int kSmemBytes =
      Config::kOwnSmemBytes
          ? Config::kOwnSmemBytes
          : kSmemOffsetQ + (Config::kQInSmem ? kBlockM * Config::kHeadDim * element_size(Config::kType) : 0);
  static_assert(kSmemBytes <= Arch::kSmemBytesPerBlock, "too much smem memory");

  static constexpr bool kTakesVectorizedCache = Config::kFeatures & kVectorizedCache;
  static constexpr bool kTakesSlotDescales = Config::kFeatures & kSlotDescales;
  static constexpr bool kTakesSoftCap = Config::kFeatures & kSoftCap;
  static constexpr bool kTakesAlibi = Config::kFeatures & kAlibi;
  static constexpr bool kTakesCustomMask = Config::kFeatures & kCustomMask;
  static constexpr bool kTakesBatchInvariant = Config::kFeatures & kBatchInvariant;
  static constexpr bool kTakesKeySpans = Config::kFeatures & kKeySpans;
  static constexpr bool kTakesKeyLists = Config::kFeatures & kKeyLists;
  static constexpr ChunkEdges kChunkEdges = Config::kFeatures & kChunkEnds ? ChunkEdges::both
                                            : Config::kFeatures & kChunks  ? ChunkEdges::starts
                                                                           : ChunkEdges::none;
  static constexpr bool kNeedsOptionalFp8Mma = Arch::kFp8MmaIsOptional && Config::kFeatures & kFp8Matmul;
};

}  // namespace fmha
