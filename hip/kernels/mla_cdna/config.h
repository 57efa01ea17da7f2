// The kernels of gfx942 and gfx950 for more than 16 rows of absorbed MLA, or of head size 512.
// docs/internals/amd.md describes them.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
class WideHeadLoop;
template <class Traits>
class StepLoader;

// 64 rows x 32 keys. Two warps have the same 32 rows, and half of the channels each.
template <class Arch, int kD, class Cache = Kv16Bit, unsigned kRequires = 0>
struct CdnaWideHeadConfig : Config<Arch, kD, 512, Cache> {
  static constexpr const char* kFamily = "mla_cdna";
  template <class Traits>
  using MainLoop = WideHeadLoop<Traits>;
  template <class Traits>
  using Loader = StepLoader<Traits>;
  static constexpr bool kInterleavesMmas = true, kPlansCall = true, kLoopsOverSegments = false;
  static constexpr bool kWaitsForMfmas = false;  // each use of a result follows in straight-line code

  static constexpr unsigned kRequiredFeatures = kRequires;
  static constexpr unsigned kFeatures =
      kRequires | kAnySoftCap | kCustomMask | kChunks | kChunkEnds | kKeyLists | kKeySpans;
  static constexpr uint32_t kMinRows = 17;  // fewer go to a decode kernel

  static constexpr int kWarpM = 32,
                       kStepN = 32;  // each operand of K and V is read for as many rows as it can
  static constexpr int kWarpsM = 2, kWarpsD = 2, kBlocksPerSm = 1;  // a warp needs most of a SIMD's registers
  static constexpr int kAtomVecs = 8;                               // a key's 128 bytes are one cache line
  // A tile waits in registers. gfx950 multiplies one step faster than memory answers, so there it has two,
  // unless dequantizing both K and V makes the step longer.
  static constexpr bool kDequantizesBoth = Cache::kIsQuantized && !(kRequires & kValuesInsideKeys);
  static constexpr int kBlockN = kDequantizesBoth ? kStepN : Arch::kMfmaDepth / 8 * kStepN;

  // Where V is a tensor of its own, K and V are each replaced while the other is multiplied. A tile that is
  // both gets a second stage, if there is room.
  static constexpr bool kStageHoldsOneStep = true;
  static constexpr int kStepBytes = 2 * kStepN * (kRequires & kValuesInsideKeys ? kD : kD + 512);
  static constexpr int kStages =
      kRequires & kValuesInsideKeys && 2 * kStepBytes < Arch::kSmemBytesPerBlock ? 2 : 1;
  // The partial scores follow the stages. If those fill the shared memory, they take the place of K.
  static constexpr bool kScoresReplaceK = kStages * kStepBytes == Arch::kSmemBytesPerBlock;
  static constexpr int kScoresOffset = kScoresReplaceK ? 0 : kStages * kStepBytes;
  static constexpr int kOwnSmemBytes =
      larger(kStepBytes, kScoresOffset + kWarpsM * kWarpsD * kWarpM * kStepN * 4);
};

template <class Arch, class Cache = Kv16Bit>
using CdnaMlaConfig = CdnaWideHeadConfig<Arch, 576, Cache, kValuesInsideKeys>;

}  // namespace fmha
