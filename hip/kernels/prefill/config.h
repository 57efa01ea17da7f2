// The prefill kernels that every target runs. They verify drafts, and take the calls with options that the
// target's own prefill kernel lacks. On NVIDIA's GPUs other than Hopper, they take all long requests too.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
struct DoubleBufferedLoop;
template <class Traits>
class TileLoader;
template <class Traits>
struct SixteenRowMma;

// 64 rows, so a request that verifies drafts loads each key once, and keeps all four warps busy.
template <class Arch, int kD, int kDv = kD, class Cache = Kv16Bit>
struct PrefillConfig : Config<Arch, kD, kDv, Cache> {
  static constexpr const char* kFamily = "prefill";
  template <class Traits>
  using MainLoop = DoubleBufferedLoop<Traits>;
  template <class Traits>
  using Loader = TileLoader<Traits>;
  template <class Traits>
  using Mma = std::conditional_t<Arch::kTiledMmaRows == 16, TiledMma<Traits>, SixteenRowMma<Traits>>;
  static constexpr bool kLoopsOverSegments = false, kPlansCall = true;

  static constexpr int kWarpM = 16;
  // At D = 256, two stages of 32 keys fill the 64 KiB of gfx942. NVIDIA's GPUs keep 64 KiB in flight on an
  // SM.
  static constexpr int kStepN = 32, kBlockN = Arch::kHasCopyGroups && kD <= 128 ? 64 : 32;
  static constexpr int kAtomVecs = Arch::kWarpSize / 8;  // so four warps load 32 keys of an atom in one pass
  // A small register file holds two blocks of 255 registers.
  static constexpr int kBlocksPerSm =
      Arch::kHasLargeRegisterFile
          ? smaller(Arch::kSmemBytesPerSm / (2 * kBlockN * (kD + kDv) * 2), kDv > 128 ? 2 : 3)
          : 2;
  // Q would take 64 registers beside the output's 128.
  static constexpr bool kQInSmem = !Arch::kHasLargeRegisterFile && kD > 192;
  static constexpr unsigned kFeatures = kAnySoftCap | kAlibi | kCustomMask | kChunks | kChunkEnds |
                                        kKeySpans | (Cache::kIsQuantized ? kSlotDescales : 0);
};

// For long requests on mma.sync: 128 rows x 32 or 64 keys. At D = 256 its output would take all the
// registers.
template <class Arch, int kD, class Cache = Kv16Bit, unsigned kInlines = 0>
struct LongPrefillConfig : PrefillConfig<Arch, kD, kD, Cache> {
  static constexpr bool kSpeculatesSoftmax = true, kLoopsOverSegments = true, kPlansCall = false;
  static constexpr int kWarpM = 32;  // each operand of K and V then feeds two MMAs
  static constexpr int kBlockN = kD <= 64 ? 64 : 32, kStepN = kBlockN;  // 32 KiB for the two stages
  // The output, the scores and their exponents take 192 registers.
  static constexpr bool kQInSmem = true;
  static constexpr uint32_t kMinRows = 65;  // fewer fit one block of PrefillConfig
  static constexpr unsigned kFeatures = kChunks | kKeySpans | kInlines, kRequiredFeatures = kInlines,
                            kInlinedFeatures = kInlines;
};

}  // namespace fmha
