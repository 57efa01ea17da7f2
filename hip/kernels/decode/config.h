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
  static constexpr bool kWaitsForMfmas = false;  // the next loads follow each GEMM, and fill that time

  static constexpr unsigned kRequiredFeatures = kLayout;
  static constexpr unsigned kFeatures = kLayout | kSoftCap | kAlibi | kCustomMask | kChunks;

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

}  // namespace fmha
