// The sizes that follow from a kernel's config, and its layout of shared memory. The host reads these too.
#pragma once

#include "arch/features.h"
#include "arch/targets.h"
#include "core/visibility.h"

namespace fmha {

// A vector is what one access moves: 16 bytes, or eight 16-bit elements.
constexpr int kVecElems = 8;
constexpr int kVecBytes = 16;

// Each block of a kernel that plans the call reads every request, and keeps 8 bytes of it in shared memory. A
// larger batch has its plan made once, by a launch of its own.
constexpr int kMostRequestsPlannedInBlock = 1024;
constexpr int kPlannerSmemBytes = 8 * kMostRequestsPlannedInBlock + 512;

template <class Config>
struct KernelShape : Config {
  using Arch = typename Config::Arch;

  static constexpr int kWarpSize = Arch::kWarpSize;
  static constexpr int kMmaWarps = Config::kWarpsM * Config::kWarpsN * Config::kWarpsD;
  static constexpr int kThreads = kWarpSize * (kMmaWarps + Config::kProducerWarps);
  static constexpr int kLoaderThreads =
      kWarpSize * (Config::kProducerWarps ? Config::kProducerWarps : kMmaWarps);
  static constexpr int kBlockM = Config::kWarpsM * Config::kWarpM;
  // The channels that one warp takes in Q.K, in whole MMAs, and in P.V.
  static constexpr int kWarpHeadDim = ceil_div(Config::kHeadDim / 32, Config::kWarpsD) * 32;
  static constexpr int kWarpHeadDimV = Config::kHeadDimV / Config::kWarpsD;

  // In shared memory, K and V are each cut by channel into swizzle atoms of [key][kAtomVecs]. Loader threads
  // fill an atom in address order, which gfx950's asynchronous copies need, and which has no bank conflicts.
  static constexpr int kAtomRowBytes = Config::kAtomVecs * kVecBytes;
  static constexpr int kAtomBytes =
      (Config::kStageHoldsOneStep ? Config::kStepN : Config::kBlockN) * kAtomRowBytes;
  static constexpr int kAtomChannels = kAtomRowBytes / element_size(Config::kType);
  static constexpr int kAtomsK = Config::kHeadDim / kAtomChannels;
  static constexpr int kAtomsV = Config::kHeadDimV / kAtomChannels;
  static_assert(Config::kHeadDim % kAtomChannels == 0 && Config::kHeadDimV % kAtomChannels == 0);

  // Unless the config has a layout of its own, shared memory holds [stage][K, V], and then Q.
  static constexpr bool kVInsideK = Config::kRequiredFeatures & kValuesInsideKeys;
  static constexpr int kSmemOffsetV = kVInsideK ? 0 : kAtomsK * kAtomBytes;
  static constexpr int kStageBytes = (kAtomsK + (kVInsideK ? 0 : kAtomsV)) * kAtomBytes;
  static constexpr int kSmemOffsetQ =
      Config::kOwnSmemBytes ? Config::kOwnSmemOffsetQ : Config::kStages * kStageBytes;
  static constexpr int kLoopSmemBytes =
      Config::kOwnSmemBytes
          ? Config::kOwnSmemBytes
          : kSmemOffsetQ + (Config::kQInSmem ? kBlockM * Config::kHeadDim * element_size(Config::kType) : 0);
  static constexpr int kSmemBytes = larger(kLoopSmemBytes, Config::kPlansCall ? kPlannerSmemBytes : 0);
  static_assert(Config::kMostPlannedRequests <= kMostRequestsPlannedInBlock);
  static_assert(kSmemBytes <= Arch::kSmemBytesPerBlock, "too much shared memory");

  static constexpr bool kInlinesSoftCap = Config::kInlinedFeatures & kSoftCap;
  static constexpr bool kInlinesAlibi = Config::kInlinedFeatures & kAlibi;
  static constexpr bool kInlinesSlotDescales = Config::kInlinedFeatures & kSlotDescales;
  static constexpr bool kTakesVectorizedCache = Config::kFeatures & kVectorizedCache;
  static constexpr bool kTakesSlotDescales = Config::kFeatures & kSlotDescales;
  static constexpr bool kTakesByteDescales = Config::kFeatures & kByteDescales;
  static constexpr bool kTakesFloatDescales = Config::kFeatures & kFloatDescales;
  static constexpr bool kTakesTail = Config::kFeatures & kTail;
  static constexpr bool kTakesSoftCap = Config::kFeatures & kSoftCap;
  static constexpr bool kTakesAlibi = Config::kFeatures & kAlibi;
  static constexpr bool kTakesCustomMask = Config::kFeatures & kCustomMask;
  static constexpr bool kTakesAttnMask = Config::kFeatures & kAttnMask;
  static constexpr bool kTakesBatchInvariant = Config::kFeatures & kBatchInvariant;
  static constexpr bool kTakesKeySpans = Config::kFeatures & kKeySpans;
  static constexpr bool kTakesKeyLists = Config::kFeatures & kKeyLists;
  static constexpr ChunkEdges kChunkEdges = Config::kFeatures & kChunkEnds ? ChunkEdges::both
                                            : Config::kFeatures & kChunks  ? ChunkEdges::starts
                                                                           : ChunkEdges::none;
};

}  // namespace fmha
