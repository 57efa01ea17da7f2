// The decode kernels, for requests of up to 16 packed rows. Every target runs them.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
struct DecodeLoop;
template <class Traits>
class DecodeLoader;
template <class Traits>
struct RegisterMma;

// 16 rows x 4 steps of 32 keys, or of 64 in FP8. `kLayout` is 0 or kVectorizedCache. A kernel has one layout
// and one encoding, since a branch between its loads would make it wait for them.
template <class Arch, int kD, class Cache = Kv16Bit, unsigned kLayout = 0>
struct DecodeConfig : Config<Arch, kD, kD, Cache> {
  static constexpr const char* kFamily = "decode";
  template <class Traits>
  using MainLoop = DecodeLoop<Traits>;
  template <class Traits>
  using Loader = DecodeLoader<Traits>;
  template <class Traits>
  using Mma = RegisterMma<Traits>;
  static constexpr bool kPlansCall = true;
  static constexpr bool kWaitsForMfmas = false;  // the next loads follow each GEMM, and fill that time

  static constexpr unsigned kRequiredFeatures = kLayout;
  static constexpr unsigned kFeatures = kLayout | kAnySoftCap | kAlibi | kCustomMask | kChunks | kKeySpans;

  static constexpr int kWarpM = 16, kWarpsM = 1;  // the smallest MMA
  static constexpr uint32_t kMaxRows = 16;        // more would load the keys once for each block
  // Each of a row's four lanes takes 16 bytes of a channel. So a step has 128 D bytes of K and V.
  static constexpr int kBlockN = 4 * Cache::kElemsPerVec, kStepN = kBlockN;
  static constexpr int kStages = 0, kAtomVecs = 4;  // no tile is shared

  static constexpr bool kLoadsWaitInSmem = !Arch::kHasLargeRegisterFile;  // see LaneLoads
  // A warp for each SIMD, but at D = 256 shared memory holds the loads of only two.
  static constexpr int kWarpsN = kLoadsWaitInSmem && kD > 128 ? 2 : 4;
  // Half of each warp's step is always in flight, and these make that 64 KiB. At D = 64 it is 48, since
  // a fourth block would leave too few registers.
  static constexpr int kBlocksPerSm = kD == 64 ? 3 : kD == 128 || kLoadsWaitInSmem ? 2 : 1;
  static constexpr bool kQInSmem = kD > 128;  // the output and the loads need the registers

  // Shared memory holds each warp's Q and its loads of K and of V, and then the block's totals.
  static constexpr int kLoadsBytes = kLoadsWaitInSmem ? kWarpsN * 64 * kD : 0;
  static constexpr int kLoadsOffsetK = kQInSmem ? kWarpsN * kWarpM * kD * 2 : 0;
  static constexpr int kLoadsOffsetV = kLoadsOffsetK + kLoadsBytes;
  static constexpr int kTotalsOffset = kLoadsOffsetV + kLoadsBytes;
  static constexpr int kOwnSmemBytes = kTotalsOffset + kWarpM * (kD * 4 + 4 * kVecBytes);
};

// For a list of keys with each token or, in a quantized cache, descales for each slot. Their loads would slow
// the other kernels down.
template <class Arch, int kD, class Cache = Kv16Bit>
struct SparseDecodeConfig : DecodeConfig<Arch, kD, Cache> {
  static constexpr unsigned kInlinedFeatures = Cache::kIsQuantized ? kSlotDescales : 0;
  static constexpr unsigned kRequiredFeatures = Cache::kIsQuantized ? 0 : kKeyLists;
  static constexpr unsigned kFeatures = kKeyLists | kInlinedFeatures | kAnySoftCap | kChunks;
};

// Head size 512. The four warps have the same keys and 128 channels each, and add up their scores in each
// step.
template <class Arch, class Cache = Kv16Bit>
struct SplitDecodeConfig : DecodeConfig<Arch, 128, Cache> {
  using Base = DecodeConfig<Arch, 128, Cache>;
  static constexpr int kHeadDim = 512, kHeadDimV = 512, kMinHeadDim = 257, kWarpsN = 1, kWarpsD = 4;
  static constexpr bool kInterleavesChannels = false;  // so that a cache line is loaded by one warp
  // The partial scores take the place of the totals. Steps alternate between two sets, and so need one
  // barrier.
  static constexpr int kOwnSmemBytes = Base::kTotalsOffset + 2 * kWarpsD * Base::kWarpM * Base::kStepN * 4;
};

}  // namespace fmha
