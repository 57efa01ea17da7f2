// The kernels that multiply in FP8, where `fp8_matmul` permits it. docs/fp8.md derives their error bound.
#pragma once

#include "kernels/config.h"

namespace fmha {

template <class Traits>
struct DoubleBufferedLoop;
template <class Traits>
class TransposingLoader;
template <class Traits>
struct Fp8Mma;

// 256 rows on AMD or 128 on NVIDIA, x 128 keys. `kLayout` is 0 or kVectorizedCache.
template <class Arch, unsigned kLayout = 0>
struct Fp8MatmulConfig : Config<Arch, 128, 128, KvFp8<Arch::kNativeFp8>> {
  static constexpr const char* kFamily = "fp8_matmul";
  using QueryFormat = KvFp8<Arch::kNativeFp8>;
  template <class Traits>
  using MainLoop = DoubleBufferedLoop<Traits>;
  template <class Traits>
  using Loader = TransposingLoader<Traits>;
  template <class Traits>
  using Mma = Fp8Mma<Traits>;
  static constexpr bool kUsesWgmma = Arch::kHasWgmma;  // there, mma.sync would convert FP8 to fp16
  static constexpr unsigned kRequiredFeatures = kFp8Matmul | kLayout, kFeatures = kRequiredFeatures;

  static constexpr int kWarpM = Arch::kWarpSize / 2;  // the rows of one MMA
  static constexpr int kWarpsM = 8;    // each loads 16 keys, which are one vector of a vectorized V
  static constexpr int kBlockN = 128;  // two stages fill the 64 KiB of gfx942
  static constexpr int kStepN = 64;    // the scores of more would not fit beside the output and a step's sums
  static constexpr int kAtomVecs = 8;  // a whole key
  static constexpr int kBlocksPerSm = 1;  // which is already two warps to a SIMD
  static constexpr bool kQInSmem = !Arch::kHasLargeRegisterFile && !kUsesWgmma;  // or ptxas would spill
  static constexpr uint32_t kMinRows = 17;  // fewer are bound by memory, and decode serves them better
};

}  // namespace fmha
