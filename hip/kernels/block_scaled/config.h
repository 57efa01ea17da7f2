// The kernels for block-scaled caches: int8 and FP4, descales for groups of channels, and tails. Every target
// runs them, on the split-D loop. No kernel rounds a dequantized K, so each kind of descale has its own way:
//
//   a byte for each group   is multiplied in as the tile is loaded, where 16 bits hold the product exactly
//   fp32                    multiplies the scores and probabilities of the warp whose channels it covers
//   anything else           is `kUnusualScaling`, for which the generic kernel multiplies K in two parts
#pragma once

#include "kernels/mla_sparse/config.h"

namespace fmha {

template <class Traits>
class ScaledLoader;
template <class Traits>
class GenericScaledLoader;

// The channels of one load, and the fewest that share a descale.
constexpr int kGroupChannels = 16;
// In an MLA kernel, the channels of one warp, those of all four, and the most in a tail.
constexpr int kWarpChannels = 128, kLatentChannels = 512, kTailChannels = 64;

// Whether `ScaledLoader` can read K or V.
inline bool is_usual_scaling(const CacheView& view, const DescaleView& descale, const BlockScaling& blocks,
                             DType operand_type) {
  const CacheView& tail = blocks.tail;
  if (tail.channels > 0 &&
      (tail.type != operand_type || tail.channels > kTailChannels || tail.channels % kGroupChannels != 0))
    return false;
  if (blocks.descale.data && blocks.descale_type != DType::f32) {
    const bool is_exact =
        blocks.descale_type == DType::e8m0 ? operand_type == DType::bf16 : view.type == DType::e2m1;
    return is_exact && blocks.group_stride <= 1;
  }
  if (!blocks.descale.data && !descale.per_slot) return true;
  // No warp may have channels of two groups, nor both some with a descale and some without.
  const int group = blocks.descale.data ? blocks.group_channels.value() : view.channels;
  return (group == view.channels || group % kWarpChannels == 0) &&
         (tail.channels > 0 ? view.channels == kLatentChannels : view.channels <= kLatentChannels);
}

// int8 and E4M3. Only gfx942, whose own format is FNUZ, has any use for that.
template <class Arch>
using KvScaled8Bit = std::conditional_t<Arch::kNativeFp8 == DType::e4m3fn, KvFormat<Fp8<DType::e4m3fn>, Int8>,
                                        KvFormat<Fp8<DType::e4m3fnuz>, Fp8<DType::e4m3fn>, Int8>>;

// FP4 needs a descale for every few channels, so those for a whole slot would only slow its kernels down.
template <class Cache>
constexpr unsigned kScaledFeatures = kByteDescales | kUnalignedCache | kOutScale | kCustomMask | kChunks |
                                     kChunkEnds | kKeyLists | (Cache::kBits == 8 ? kSlotDescales : 0);

template <class Base>
struct ScaledConfig : Base {
  static constexpr const char* kFamily = "block_scaled";
  template <class Traits>
  using Loader = ScaledLoader<Traits>;
  static constexpr unsigned kInlinedFeatures = Base::kFeatures & kSlotDescales;
  static constexpr bool kWaitsForMfmas = true, kLoopsOverSegments = false;
};

// Head size 128, in `kRowWarps` warps that each have all the channels.
template <class Arch, class Cache, int kRowWarps>
struct ScaledHeadConfig
    : ScaledConfig<SplitDConfig<Arch, 128, 128, Cache, kRowWarps, 1,
                                kScaledFeatures<Cache> | kAnySoftCap | kAlibi | kKeySpans, 0>> {
  static constexpr int kAtomVecs = 4;  // so many threads load a key, and each asks for its address once
};

// A block is one warp, so it waits for no other. It also takes the prefill in fp16, which has no kernel of
// its own.
template <class Arch, class Cache>
struct ScaledDecodeConfig : ScaledHeadConfig<Arch, Cache, 1> {
  // Each of its threads then reads no more requests than in a block of four warps.
  static constexpr int kMostPlannedRequests = kMostRequestsPlannedInBlock / 4;
  // What gfx942's shared memory holds, and what the registers do elsewhere. With results in AGPRs, a third
  // warp on each of gfx950's SIMDs would make the 8-bit kernel spill.
  static constexpr bool kFitsThreeWarps =
      Arch::kHasLargeRegisterFile && !(Arch::kResultsInAgprs && Cache::kBits == 8);
  static constexpr int kBlocksPerSm = Arch::kSmemBytesPerSm <= 64 << 10 ? 7 : kFitsThreeWarps ? 12 : 8;
};

template <class Arch, class Cache>
struct ScaledPrefillConfig : ScaledHeadConfig<Arch, Cache, 4> {
  static constexpr uint32_t kMinRows = 17;
};

// One tile is both K and V. Each warp has 128 adjacent channels, and two also have half of what follows.
template <class Arch, class Cache, int kRowWarps>
struct ScaledMlaConfig : ScaledConfig<SplitDConfig<Arch, 576, 512, Cache, kRowWarps, 4,
                                                   kScaledFeatures<Cache> | kValuesInsideKeys | kTail |
                                                       (Cache::kBits == 8 ? kFloatDescales : 0),
                                                   kValuesInsideKeys>> {
  static constexpr bool kInterleavesChannels = false;
};

template <class Arch, class Cache>
struct ScaledMlaDecodeConfig : ScaledMlaConfig<Arch, Cache, 1> {
  static constexpr uint32_t kMaxRows = 16;
  static constexpr int kBlockN = Arch::kWarpSize;  // a key for each lane
};

// Takes whatever the others have left, and so ends each target's list. It is slow: nothing is loaded ahead.
template <class Arch>
struct GenericScaledConfig
    : ScaledConfig<SplitDConfig<Arch, 576, 512, KvEvery, 2, 4, kEveryFeature & ~kVectorizedCache, 0>> {
  template <class Traits>
  using Loader = GenericScaledLoader<Traits>;
  static constexpr int kMinHeadDim = 0;
  static constexpr bool kRoundsKeys = true;
  static constexpr bool kPlansCall = false;  // ROCm 6.4 would spill scalar registers
};

}  // namespace fmha
