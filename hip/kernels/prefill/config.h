// The prefill kernels that every target runs. They take the requests that are too long for the decode kernel
// and too short for the target's own prefill kernel, and the calls with options that it lacks.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
struct DoubleBufferedLoop;
template <class Traits>
class CopyingLoader;
template <class Traits>
class ConvertingLoader;

// 128 rows x 32 keys on AMD, and 64 x 32 on NVIDIA.
template <class Arch, int kD, int kDv = kD, class Cache = Kv16Bit>
struct PrefillConfig : Config<Arch, kD, kDv, Cache> {
  static constexpr const char* kFamily = "prefill";
  template <class Traits>
  using MainLoop = DoubleBufferedLoop<Traits>;
  template <class Traits>
  using Loader = std::conditional_t<Cache::kMayBeQuantized, ConvertingLoader<Traits>, CopyingLoader<Traits>>;
  static constexpr bool kLoopsOverSegments = false;

  static constexpr int kWarpM = Arch::kWarpSize / 2;  // the rows of one MMA
  // At D = 256, two stages of these fill the 64 KiB of gfx942.
  static constexpr int kBlockN = 32, kStepN = 32;
  static constexpr int kAtomVecs = Arch::kWarpSize / 8;  // so four warps load an atom in one pass
  // A small register file holds two blocks of 255 registers. In a large one, an output of 256 channels leaves
  // no room for a second block.
  static constexpr int kBlocksPerSm = Arch::kHasLargeRegisterFile && kDv > 128 ? 1 : 2;
  // Q would take 64 registers beside the output's 128.
  static constexpr bool kQInSmem = !Arch::kHasLargeRegisterFile && kD > 192;
};

// Takes any E4M3 or 16-bit cache and any change to the scores. It is slower: K and V pass through registers.
template <class Arch, int kD>
struct FallbackPrefillConfig : PrefillConfig<Arch, kD, kD, Kv16BitOrE4m3> {
  static constexpr unsigned kFeatures = kVectorizedCache | kSlotDescales | kSoftCap | kAlibi | kCustomMask;
};

// For long requests on mma.sync: 128 rows x 32 or 64 keys. At D = 256 its output would take all the
// registers.
template <class Arch, int kD, class Cache = Kv16Bit, unsigned kNeeds = 0>
struct LongPrefillConfig : PrefillConfig<Arch, kD, kD, Cache> {
  static constexpr bool kSpeculatesSoftmax = true, kLoopsOverSegments = true;
  static constexpr int kWarpM = 32;  // each operand of K and V then feeds two MMAs
  static constexpr int kBlockN = kD <= 64 ? 64 : 32, kStepN = kBlockN;  // 32 KiB for the two stages
  // The output, the scores and their exponents take 192 registers.
  static constexpr bool kQInSmem = true;
  static constexpr uint32_t kMinRows = 65;  // fewer fit one block of PrefillConfig
  static constexpr unsigned kFeatures = kNeeds, kRequiredFeatures = kNeeds;
};

}  // namespace fmha
